import json

from hvd_rasa.compat import keras
from hvd_rasa.snapshots.callback_state import CallbackState
from hvd_rasa.snapshots.store import Snapshot

EPOCHS_SEEN, NEVER_CHANGED = [], 1


def test_state_in_a_closure_or_a_module_is_restored():
    def make():
        steps = 0

        def count(epoch, logs):
            nonlocal steps
            steps += 3 * NEVER_CHANGED
            EPOCHS_SEEN.append(epoch)
            return steps

        EPOCHS_SEEN.clear()
        callback = keras.callbacks.LambdaCallback(on_epoch_end=count)
        return count, CallbackState([callback])

    count, state = make()
    count(0, {}), count(1, {})
    outlines, arrays = state.capture()
    assert len(outlines) == 2
    count, state = make()
    state.restore(Snapshot(2, 0, {"callbacks": json.loads(json.dumps(outlines))}, arrays))
    assert count(2, {}) == 9 and EPOCHS_SEEN == [0, 1, 2]
