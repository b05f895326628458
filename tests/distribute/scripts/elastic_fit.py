"""A user's script that knows nothing of the job's size. Usage: FOLDER [ENGINE]

It dawdles until the file `hurry` exists, so that a test can act on it at leisure. While `broken`
exists, rank 1 dies as it starts.
"""

import hashlib
import json
import os
import signal
import sys
import time
from pathlib import Path

FOLDER = Path(sys.argv[1])
if (FOLDER / "broken").exists() and os.environ.get("KERASPERF_RANK") == "1":
    os.kill(os.getpid(), signal.SIGKILL)

import numpy as np  # noqa: E402

import kerasperf as kp  # noqa: E402

kp.init("float32", *sys.argv[2:])
import keras  # noqa: E402


class Pace(keras.callbacks.Callback):
    steps = 0

    def on_train_batch_end(self, batch, logs=None):
        self.steps += 1
        write(f"rank{kp.rank()}", {"size": kp.size(), "steps": self.steps, "pid": os.getpid()})
        if not (FOLDER / "hurry").exists():
            time.sleep(0.05 if self.steps < 10 else 1)


def write(name, value):
    (FOLDER / f"{name}.part").write_text(json.dumps(value))
    (FOLDER / f"{name}.part").replace(FOLDER / name)


random = np.random.default_rng(0)
x, y = (random.standard_normal((400, width), "float32") for width in (6, 2))
keras.utils.set_random_seed(0)
layers = keras.layers
middle = [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.2)]
model = keras.Sequential([keras.Input((6,)), *middle, layers.Dense(2)])
kp.compile(model, keras.optimizers.Adam(0.01), "mse")
throughput = kp.callbacks.Throughput(FOLDER, verbose=False)
saving = kp.callbacks.Checkpoint(FOLDER / "checkpoints", every=4)
model.fit(x, y, batch_size=4, epochs=4, callbacks=[throughput, saving, Pace()], verbose=0)
if kp.rank() == 0:
    bits = hashlib.sha256(b"".join(weight.tobytes() for weight in model.get_weights()))
    write("result", {"bits": bits.hexdigest(), "summary": throughput.summary})
