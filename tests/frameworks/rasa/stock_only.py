"""Stock Rasa, unable to import this package, Horovod or MPI.

`stock_only.py answer MODEL` prints predictions, and `stock_only.py load MODEL` checks that each
neural model has exactly the weights in the archive. Any other arguments go to the `rasa` command.
"""

import asyncio
import json
import sys

sys.modules.update(dict.fromkeys(["hvd_rasa", "horovod", "mpi4py"]))

if sys.argv[1] == "answer":
    from rasa.core.agent import Agent

    agent = Agent.load(sys.argv[2])
    parsed = asyncio.run(agent.parse_message("a ticket to Lyon"))
    replies = [asyncio.run(agent.handle_text(text)) for text in ("hello", "can I bring my bike")]
    answer = {"intent": parsed["intent"]["name"], "replies": [x[0]["text"] for x in replies]}
    answer["entities"] = [entity["value"] for entity in parsed["entities"]]
    print("\n" + json.dumps(answer))
elif sys.argv[1] == "load":
    import numpy as np
    import tensorflow as tf
    from rasa.core.agent import Agent
    from rasa.utils.tensorflow.models import RasaModel

    def load_and_check(kind, path, *args, stock=RasaModel.load.__func__, **kwargs):
        """Rasa hides a loader's error, so a model that has been checked is announced."""
        model, saved = stock(kind, path, *args, **kwargs), tf.train.load_checkpoint(path)
        names = [x for x in saved.get_variable_to_shape_map() if "_tf_layers" in x]
        weights = [saved.get_tensor(x) for x in names if "OPTIMIZER_SLOT" not in x]
        assert model.trainable_variables
        for variable in model.trainable_variables:
            assert any(np.array_equal(variable, x) for x in weights), variable.name
        print(f"\nloaded whole: {path}")
        return model

    RasaModel.load = classmethod(load_and_check)
    agent = Agent.load(sys.argv[2])
    for text in ("hello", "a ticket to Lyon"):
        asyncio.run(agent.handle_text(text))
else:
    from rasa.__main__ import main

    main()
