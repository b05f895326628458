"""Replays what tensorflow-addons 0.23.0 did on TensorFlow 2.15.1.

The cases are stored ones, or those that `make test-addons` has just recorded.
"""

import json
import os
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import kerasperf as kp

RECORD = Path(os.environ.get("KERASPERF_ADDONS_RECORD", Path(__file__).with_name("addons.jsonl")))
CASES = [json.loads(line) for line in RECORD.read_text().splitlines()]
OURS = [case for case in CASES if case["optimizer"] in kp.optimizers.__all__]
CLIPPING = {"clipnorm", "global_clipnorm", "clipvalue"}


def is_sparse(case):
    return "rows" in case["steps"][0]


def label(case):
    return "-".join(
        [case["optimizer"], "sparse" if is_sparse(case) else "dense", *case["arguments"]]
    )


def counterpart(case):
    """The optimizer that docs/optimizers.md names for the case's."""
    name, arguments = case["optimizer"], dict(case["arguments"])
    if name in ("AdamW", "SGDW"):
        arguments["weight_decay"] /= arguments["learning_rate"]
        return getattr(keras.optimizers, name.replace("SGDW", "SGD"))(**arguments)
    if name == "LAMB":
        return keras.optimizers.Lamb(epsilon=1e-6, **arguments)
    return getattr(kp.optimizers, name)(**arguments)


def assert_replays(case, optimizer, xla=False):
    variable = keras.Variable(np.float32(case["initial"]))
    optimizer.build([variable])

    def apply(gradient, rows):
        if rows is not None:
            gradient = tf.IndexedSlices(gradient, rows, tf.shape(variable))
        optimizer.apply([gradient], [variable])

    apply = tf.function(apply, jit_compile=True) if xla else apply
    for step in case["steps"]:
        apply(tf.constant(step["gradient"]), tf.constant(step["rows"]) if "rows" in step else None)
        np.testing.assert_allclose(variable.numpy(), step["weights"], atol=1e-5, rtol=0)


def test_the_record_covers_each_argument_on_dense_and_sparse_gradients():
    covered = {(c["optimizer"], is_sparse(c), name) for c in CASES for name in c["arguments"]}
    shared = ["beta_1", "beta_2", "epsilon", "decay"]
    arguments = {"LazyAdam": shared, "NovoGrad": [*shared, "weight_decay", "grad_averaging"]}
    wanted = {(o, s, name) for o in arguments for name in arguments[o] for s in (False, True)}
    assert wanted | {(o, False, "amsgrad") for o in arguments} <= covered


@pytest.mark.parametrize("case", CASES, ids=label)
def test_matches_addons(case):
    assert_replays(case, counterpart(case))


# Addons clips the copies of a repeated row apart. DistributedOptimizer clips their sum.
@pytest.mark.parametrize(
    "case", [c for c in OURS if not (is_sparse(c) and CLIPPING & set(c["arguments"]))], ids=label
)
def test_matches_addons_inside_distributed_optimizer(case):
    assert_replays(case, kp.DistributedOptimizer(counterpart(case), loss_scale=None))


def fullest(sparse):
    novograd = [c for c in CASES if c["optimizer"] == "NovoGrad" and is_sparse(c) == sparse]
    return max(novograd, key=lambda case: len(case["arguments"]))


@pytest.mark.parametrize("case", [fullest(sparse=False), fullest(sparse=True)], ids=label)
def test_novograd_matches_addons_under_xla(case):
    assert_replays(case, counterpart(case), xla=True)
