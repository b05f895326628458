"""Prints a budget, the process's peak under it, and its peak without it."""

import numpy as np

import kerasperf as kp
from kerasperf.runtime.memory import host_bytes, peak_host_bytes

kp.init("float32")
import keras  # noqa: E402

layers = [keras.layers.Dense(16, "tanh") for _ in range(48)]
model = keras.Sequential([keras.Input((1024, 16)), *layers])
batch = np.ones((256, 1024, 16), "f4")  # 16 MiB
print(budget := host_bytes() + 650 * 2**20)
for given in (budget, None):
    kp.compile(model, "sgd", "mse", memory_budget=given)
    model.train_on_batch(batch, batch)
    print(peak_host_bytes())
