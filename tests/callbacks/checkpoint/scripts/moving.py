"""Trains on data that `fit` divides, and on data that it has divided itself, up to a step."""

import contextlib
import sys

import kerasperf as kp

kp.init(precision="float32")
import keras  # noqa: E402
import toy  # noqa: E402
from stopped_fits import At, Crash  # noqa: E402

folder, *stop = sys.argv[1:]
for way, data in {"whole": toy.data(144), "sharded": kp.shard(toy.data(144))}.items():
    model = toy.dense_model()
    rate = keras.optimizers.schedules.CosineDecay(0.1, 9)
    kp.compile(model, keras.optimizers.Adam(rate), "mse", accumulation_steps=2)
    callbacks = [kp.callbacks.Checkpoint(f"{folder}/{way}", every=1), At(*map(int, stop))]
    with contextlib.suppress(Crash):
        toy.fit(model, *data, batch_size=12, epochs=3, callbacks=callbacks)
        model.save(f"{folder}/{way}.keras")
