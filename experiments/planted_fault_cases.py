"""The cases of planted_faults.py, which imports this after `kp.init`.

Each returns a function that runs `fit` with or without its fault, and returns the summary. Only
the fault differs between the two, and the cure is what the verdict advises. Faults are sized by
the step, so that they weigh alike on any machine.
"""

import itertools
import math
import statistics
import time
import timeit
from collections.abc import Callable
from typing import Any

import keras
import local_jobs
import numpy as np
import tensorflow as tf

import kerasperf as kp
from kerasperf.runtime import cores

Fit = Callable[[bool], dict[str, Any]]

BATCH_SIZE, LENGTH, WIDTH = 16, 128, 192
STEPS = 36
BURST = "128kb"  # less than a step's gradients


def sequence_model(*first: Any, jit_compile: bool = False) -> Any:
    """Much arithmetic and few weights, so that its step is mostly compute, in a job too."""
    dense = [keras.layers.Dense(WIDTH, activation="relu") for _ in range(4)]
    last = [keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((None, 16)), *first, *dense, *last])
    kp.compile(model, keras.optimizers.SGD(1e-3), "mse", jit_compile=jit_compile)
    return model


def sequences() -> Any:
    x = tf.random.stateless_normal((BATCH_SIZE, LENGTH, 16), [0, kp.rank()])
    return tf.data.Dataset.from_tensors((x, tf.ones((BATCH_SIZE, 1)))).repeat()


def fit(model: Any, data: Any, steps: int = STEPS, **options: Any) -> dict[str, Any]:
    throughput = kp.callbacks.Throughput(verbose=False)
    model.fit(
        data, steps_per_epoch=steps, callbacks=[throughput], shuffle=False, verbose=0, **options
    )
    return throughput.summary


def step_seconds(model: Any) -> float:
    return fit(model, sequences(), 8)["step_seconds"]["median"]


def sleeping(x: Any, seconds: Callable[[], float]) -> Any:
    def sleep() -> int:
        time.sleep(seconds())
        return 0

    with tf.control_dependencies([tf.numpy_function(sleep, [], tf.int64)]):
        return tf.identity(x)


def healthy() -> Fit:
    """With a little validation, as most runs have."""
    model, data = sequence_model(), sequences()
    return lambda _: fit(model, data, STEPS // 2, epochs=2, validation_data=data.take(1))


def slow_input() -> Fit:
    """Each batch takes two steps to arrive, as from a remote disk. The cure is a cache."""
    model = sequence_model()
    delay = 2 * step_seconds(model)
    remote = sequences().take(2).map(lambda x, y: (sleeping(x, lambda: delay), y))
    slow, cached = remote.repeat().prefetch(2), remote.cache().repeat().prefetch(2)
    return lambda faulty: fit(model, slow if faulty else cached)


def few_data_threads() -> Fit:
    """Preprocessing of three steps' work has one thread. The cure is one for each core."""
    model, count = sequence_model(), cores.usable_cores()

    def on(threads: int, rounds: int) -> Any:
        def augment(x: Any, y: Any) -> Any:
            for _ in range(rounds):
                x = tf.math.lgamma(tf.sin(x) + 2)
            return x, y

        options = tf.data.Options()
        options.threading.private_threadpool_size = threads
        options.threading.max_intra_op_parallelism = 1
        return sequences().map(augment, num_parallel_calls=count).with_options(options)

    trial = iter(on(1, 100))
    next(trial)
    round_seconds = statistics.median(timeit.repeat(trial.get_next, number=1, repeat=9)) / 100
    del trial
    rounds = math.ceil(3 * count * step_seconds(model) / round_seconds)
    few, enough = on(1, rounds), on(count, rounds)
    return lambda faulty: fit(model, few if faulty else enough, 18)


def retracing() -> Fit:
    """Each batch has a length that XLA has not seen. The cure gives all the longest."""
    model = sequence_model(jit_compile=True)
    longest = BATCH_SIZE * LENGTH // 2
    x, y = tf.random.stateless_normal((2, longest, 16), [0, 0]), tf.ones((2, 1))
    steps, unused = 9, itertools.count(longest - 1, -1)

    def run(faulty: bool) -> dict[str, Any]:
        lengths = list(itertools.islice(unused, steps)) if faulty else [longest] * STEPS
        data = tf.data.Dataset.from_tensor_slices(lengths).map(lambda n: (x[:, :n], y))
        return fit(model, data, len(lengths))

    return run


def evaluation() -> Fit:
    """Every short epoch validates on all the data. The cure does so once, on a little."""
    model, data = sequence_model(), sequences()

    def run(faulty: bool) -> dict[str, Any]:
        rarely = {} if faulty else {"validation_freq": 3, "validation_steps": 2}
        return fit(model, data, STEPS // 3, epochs=3, validation_data=data.take(30), **rarely)

    return run


def slow_link() -> Fit:
    """The link takes two steps to carry the gradients. The cure lifts its limit."""
    model, data = sequence_model(), sequences()
    bits = 2 * (kp.size() - 1) * 32 * model.count_params()
    rate = f"{bits / (2 * step_seconds(model)):.0f}bit"

    def run(faulty: bool) -> dict[str, Any]:
        with local_jobs.link(rate if faulty else None, BURST):
            return fit(model, data, 24)

    return run


def slow_rank() -> Fit:
    """Rank 1 takes twice as long over each step, as on a throttled device."""
    delay = np.zeros(())
    throttle = keras.layers.Lambda(lambda x: sleeping(x, lambda: float(delay)), lambda s: s)
    model, data = sequence_model(throttle), sequences()
    seconds = step_seconds(model)

    def run(faulty: bool) -> dict[str, Any]:
        delay[()] = seconds if faulty and kp.rank() == 1 else 0
        return fit(model, data, 24)

    return run


def gathered_embeddings() -> Fit:
    """Each worker looks up most of a table, over a slow link. The cure is sparse="auto"."""
    rows = tf.random.stateless_uniform((BATCH_SIZE, 512), [0, kp.rank()], 0, 1024, tf.int32)
    data = tf.data.Dataset.from_tensors((rows, tf.ones((BATCH_SIZE, 128)))).repeat()
    models = {}
    for route in ("auto", "gather"):
        layers = [keras.layers.Embedding(1024, 128), keras.layers.GlobalAveragePooling1D()]
        models[route] = keras.Sequential([keras.Input((512,), dtype="int32"), *layers])
        kp.compile(models[route], keras.optimizers.SGD(1e-3), "mse", sparse=route)

    def run(faulty: bool) -> dict[str, Any]:
        with local_jobs.link("200mbit", BURST):
            return fit(models["gather" if faulty else "auto"], data, 12)

    return run
