"""Throughput on the JAX backend, where TensorFlow cannot be imported."""

import json
import sys

sys.modules["tensorflow"] = None

import keras  # noqa: E402
import numpy as np  # noqa: E402

import kerasperf as kp  # noqa: E402

x, y = np.ones((43, 4), "f4"), np.zeros((43, 1), "f4")
x[0] = np.nan
for steps_per_execution, count_objects in [(1, None), (4, None), (2, lambda b: (1, b[0].size))]:
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=64)
    model.compile(optimizer, "mse", steps_per_execution=steps_per_execution)
    throughput = kp.callbacks.Throughput(count_objects=count_objects)
    model.fit(x, y, batch_size=8, epochs=2, shuffle=False, verbose=0, callbacks=[throughput])
    summary = throughput.summary
    counts = [summary[key] for key in ("steps", "samples", "skipped_steps", "loss_scale")]
    assert counts == [12, 86, 2, 16], summary
    assert summary["samples_per_second"] > 0 and summary["time_shares"]["input"] > 0, summary
    assert summary["arithmetic"]["flops_per_second"] is None
    json.dumps(summary, allow_nan=False)
