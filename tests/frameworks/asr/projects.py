"""Tiny speech projects, on clips of the bundled example."""

import json

from examples.speech.make_clips import write_clips
from tests.ranks import run

CONVOLUTIONS = {
    "filters": [3, 3],
    "kernels": [3, 3],
    "strides": [2, 2],
    "paddings": ["causal"] * 2,
    "norms": ["batch", "batch"],
    "activations": ["swish"] * 2,
}
ATTENTION = {
    "encoder_num_blocks": 1,
    "encoder_dmodel": 8,
    "encoder_num_heads": 2,
    "encoder_head_size": 4,
    "encoder_dropout": 0.0,
}
CONFORMER = {
    **ATTENTION,
    "encoder_kernel_size": 3,
    "encoder_subsampling": {
        "class_name": "tensorflow_asr.models.layers.subsampling>Conv2dSubsampling",
        "config": CONVOLUTIONS,
    },
}
JOINT = {
    "prediction_embed_dim": 6,
    "prediction_num_rnns": 1,
    "prediction_rnn_units": 6,
    "prediction_projection_units": 0,
    "joint_dim": 8,
}
MODELS = {
    "ctc": ("ctc.conformer>Conformer", CONFORMER),
    "transducer": ("transducer.conformer>Conformer", {**CONFORMER, **JOINT}),
    "contextnet": (
        "transducer.contextnet>ContextNet",
        {**JOINT, "encoder_blocks": [{"nlayers": 1, "filters": 16, "strides": 2}] * 2},
    ),
    "rnnt": (
        "transducer.rnnt>RnnTransducer",
        {
            **JOINT,
            "encoder_reduction_positions": ["pre"],
            "encoder_reduction_factors": [4],
            "encoder_nlayers": 1,
            "encoder_dmodel": 8,
            "encoder_rnn_units": 8,
        },
    ),
    "deepspeech2": (
        "ctc.deepspeech2>DeepSpeech2",
        {
            "conv_kernels": [[3, 3]],
            "conv_strides": [[4, 2]],
            "conv_filters": [3],
            "rnn_nlayers": 1,
            "rnn_units": 6,
            "rnn_dropout": 0.0,
        },
    ),
    "jasper": (
        "ctc.jasper>Jasper",
        {
            "nsubblocks": 1,
            "block_channels": [6],
            "block_kernels": [3],
            "block_dropout": [0.0],
            **{
                f"{place}_additional_block_{name}": value
                for place in ("first", "second", "third")
                for name, value in {"channels": 6, "dropout": 0.0}.items()
            },
        },
    ),
    "transformer": (
        "ctc.transformer>Transformer",
        {
            **ATTENTION,
            "encoder_num_blocks": 2,
            "encoder_dff": 8,
            "encoder_subsampling": {"type": "conv2d", **CONVOLUTIONS},
        },
    ),
}
# After one update, the momentum is minus the gradient.
SGD = {"class_name": "SGD", "config": {"learning_rate": 1.0, "momentum": 0.9}}
FLAGS = ["--config-path", "config.yml", "--datadir", ".", "--modeldir", "model"]


def train(launcher, folder, *flags, kind="slice", **settings):
    command = [*launcher, "tensorflow_asr", "train", *FLAGS, "--dataset-type", kind, *flags]
    return run(command, folder, **settings)


def callback(name, **config):
    return {"class_name": f"tensorflow_asr.callbacks>{name}", "config": config}


def make_project(folder, model="ctc", clips=8, data=(), decoder=(), options=(), **learning):
    """Commands and `load` must run in `folder`."""
    write_clips(folder, "train", clips, most_words=2)
    kind, sizes = MODELS[model]
    sizes = {"vocab_size": 29, "blank": 0, "speech_config": {"num_feature_bins": 12}, **sizes}
    training = {"stage": "train", "data_paths": ["train.tsv"], "shuffle": True}
    config = {
        "decoder_config": {"type": "characters", **dict(decoder)},
        "data_config": {"train_dataset_config": training, **dict(data)},
        "model_config": {
            "class_name": f"tensorflow_asr.models.{kind}",
            "config": {**sizes, **dict(options)},
        },
        "learning_config": {"batch_size": 2, "num_epochs": 1, "optimizer_config": SGD, **learning},
    }
    (folder / "config.yml").write_text(json.dumps(config, indent=1))
    return folder
