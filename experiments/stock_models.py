"""Is any stock model slower after adding `kp.init` and `kp.compile`?

    python experiments/stock_models.py
    KERAS_BACKEND=jax python experiments/stock_models.py --model=gru

`kp.init` changes its process, so each side has its own, and they take turns of `fit`. The stock
side never imports kerasperf. A turn is timed without its first two steps.
"""

import concurrent.futures
import functools
import itertools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import presenting
import turns
from absl import app, flags

_IMAGE = "Conv2D(32, 3, activation='relu'), MaxPooling2D(), Conv2D(64, 3, activation='relu')"
# The batch's shape, and the layers before a dense head. An embedding is given tokens.
MODELS = {
    "tiny_mlp": ((32, 16), "Dense(32, 'relu')"),
    "mlp": ((256, 512), "Dense(1024, 'relu'), Dropout(0.1), Dense(1024, 'relu')"),
    "gru": ((32, 40, 16), "GRU(32)"),
    "lstm": ((32, 50, 64), "Bidirectional(LSTM(64))"),
    "embedding": ((128, 40), "Embedding(20_000, 64), GlobalAveragePooling1D()"),
    "convnet": ((32, 32, 32, 3), f"{_IMAGE}, BatchNormalization()"),
    "small_maps": ((32, 2, 2, 64), "Conv2D(64, 3, 1, 'same'), DepthwiseConv2D(3, 1, 'same')"),
    "batch_of_one": ((1, 96, 96, 3), _IMAGE),
    "wide_conv1d": ((8, 200, 64), "Conv1D(64, 25), Conv1D(64, 25)"),
    "depthwise": ((16, 32, 32, 32), "DepthwiseConv2D(3), SeparableConv2D(64, 3)"),
    "wide_separable": ((8, 300, 128), "Dense(128), SeparableConv1D(128, 33, padding='same')"),
    "transposed": ((16, 8, 8, 64), "Conv2DTranspose(64, 4, 2), Conv2DTranspose(16, 4, 2)"),
    "conv3d": ((4, 12, 24, 24, 4), "Conv3D(16, 3, activation='relu'), Conv3D(16, 3)"),
}
_CHOSEN = flags.DEFINE_multi_enum("model", list(MODELS), list(MODELS), "May be repeated.")
_ROUNDS = flags.DEFINE_integer("rounds", 9, "Turns of each.", lower_bound=1)
_TURN_SECONDS = 0.25


@functools.cache
def _compiled(name: str, is_ours: bool) -> Any:
    if is_ours:
        import kerasperf as kp

        kp.init("float32")
    import keras

    shape, source = MODELS[name]
    inputs = keras.Input(shape[1:], dtype="int32" if "Embedding" in source else "float32")
    layers = eval(f"[{source}, Flatten(), Dense(1)]", dict(vars(keras.layers)))
    model = keras.Sequential([inputs, *layers])
    (kp.compile if is_ours else keras.Model.compile)(model, keras.optimizers.Adam(1e-5), "mse")
    return model


def _step_seconds(name: str, is_ours: bool, steps: int) -> float:
    model, moments = _compiled(name, is_ours), []
    import keras

    class Clock(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
            if batch == 2:
                self.on_epoch_end(0)

        def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
            keras.ops.convert_to_numpy(self.model.trainable_weights[-1])  # waits for the device
            moments.append(time.perf_counter())

    dtype, shape = model.inputs[0].dtype, MODELS[name][0]
    x = np.random.default_rng(0).uniform(0, 20_000 if "int" in dtype else 1, shape).astype(dtype)
    batches = (same for same in itertools.repeat((x, np.ones((len(x), 1), "f4"))))
    model.fit(batches, steps_per_epoch=steps + 2, shuffle=False, verbose=0, callbacks=[Clock()])
    return (moments[1] - moments[0]) / steps


def _row(name: str, turn: Callable[[str, bool, int], float]) -> dict[str, Any]:
    steps = max(3, round(_TURN_SECONDS / min(turn(name, side, 3) for side in (True, False))))
    rounds = [[turn(name, side, steps) for side in (True, False)] for _ in range(_ROUNDS.value)]
    ours, stock = map(list, zip(*rounds, strict=True))
    return {
        "model": name,
        "kerasperf, ms": 1e3 * statistics.median(ours),
        "stock, ms": 1e3 * statistics.median(stock),
        "times as fast": turns.speed_ratio(ours, stock),
    }


def main(_: Sequence[str]) -> None:
    context = multiprocessing.get_context("spawn")
    new_process = functools.partial(concurrent.futures.ProcessPoolExecutor, 1, context)
    with new_process() as stock, new_process() as ours:

        def turn(name: str, is_ours: bool, steps: int) -> float:
            return (ours if is_ours else stock).submit(_step_seconds, name, is_ours, steps).result()

        presenting.table("A step of fit in float32", [_row(name, turn) for name in _CHOSEN.value])


if __name__ == "__main__":
    app.run(main)
