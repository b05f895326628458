"""Prints what the real tensorflow-addons does with seeded random arguments and gradients.

It runs beside TensorFlow 2.15, without kerasperf: `python record_addons.py CASES SEED`.
"""

import json
import sys

import numpy as np
import tensorflow as tf
import tensorflow_addons as tfa

ROWS, STEPS = 5, 5
OPTIMIZERS = ["NovoGrad", "LazyAdam"] * 4 + ["AdamW", "SGDW", "LAMB"]


def draw_arguments(rng, name, sparse):
    def number(low, high):
        return float(f"{np.exp(rng.uniform(np.log(low), np.log(high))):.3g}")

    rate = number(0.01, 0.3)
    if name == "SGDW":
        return {"learning_rate": rate, "momentum": 0.9, "weight_decay": number(1e-3, 0.1)}
    if name == "AdamW":
        return {"learning_rate": rate, "weight_decay": number(1e-3, 0.1)}
    if name == "LAMB":
        return {"learning_rate": rate}
    clipping = ["clipnorm", "global_clipnorm", "clipvalue"][rng.integers(3)]
    optional = {
        "beta_1": 1 - number(0.02, 0.7),
        "beta_2": 1 - number(0.002, 0.7),
        "epsilon": number(1e-9, 0.1),
        "decay": number(0.01, 1),
        clipping: number(0.3, 3),
    }
    if not sparse:  # there, addons' NovoGrad fails on amsgrad, and its LazyAdam ignores it
        optional["amsgrad"] = True
    if name == "NovoGrad":
        optional |= {"weight_decay": number(1e-3, 0.3), "grad_averaging": True}
    chosen = {key: value for key, value in optional.items() if rng.random() < 0.5}
    return {"lr" if rng.random() < 0.2 else "learning_rate": rate, **chosen}


def record(rng, name):
    sparse = name in ("NovoGrad", "LazyAdam") and rng.random() < 0.5
    arguments = draw_arguments(rng, name, sparse)
    width = [[], [2], [2, 2]][rng.integers(3)]
    initial = rng.normal(size=[ROWS, *width]).round(3)
    optimizer = getattr(tfa.optimizers, name)(**arguments)
    variable, steps = tf.Variable(np.float32(initial)), []
    for _ in range(STEPS):
        rows = rng.integers(ROWS, size=4) if sparse else np.arange(ROWS)
        values = (rng.normal(size=[len(rows), *width]) * 10 ** rng.uniform(-1, 1)).round(4)
        gradient = tf.constant(values, tf.float32)
        if sparse:
            gradient = tf.IndexedSlices(gradient, tf.constant(rows, tf.int32), tf.shape(variable))
        optimizer.apply_gradients([(gradient, variable)])
        weights = np.float64(variable.numpy()).round(7)
        step = {"gradient": values.tolist(), "weights": weights.tolist()}
        steps.append({"rows": rows.tolist(), **step} if sparse else step)
    return {"optimizer": name, "arguments": arguments, "initial": initial.tolist(), "steps": steps}


if __name__ == "__main__":
    assert tfa.__version__ == "0.23.0" and tf.__version__.startswith("2.15.")
    count, seed = map(int, sys.argv[1:])
    for number in range(count):
        case = record(np.random.default_rng([seed, number]), OPTIMIZERS[number % len(OPTIMIZERS)])
        print(json.dumps(case, separators=(",", ":")))
