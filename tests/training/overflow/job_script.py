"""A job in which only rank 1's batches go wrong. Each rank writes what it has seen."""

import json
import sys
from pathlib import Path

import kerasperf as kp

kp.init(precision="mixed_float16")
sys.path.insert(0, str(Path(__file__).parents[2]))

import keras  # noqa: E402
import numpy as np  # noqa: E402
from toy import data, fit  # noqa: E402
from training.overflow.faults import energy_model  # noqa: E402

from kerasperf.training.overflow import promoted_layers  # noqa: E402


class Largest(keras.metrics.Metric):
    """No sum, so its calls are made on the rows of all workers."""

    def __init__(self):
        super().__init__(name="largest")
        self.value = self.add_variable((), "zeros")

    def update_state(self, y, predicted, sample_weight=None):
        self.value.assign(keras.ops.maximum(self.value, keras.ops.max(predicted)))

    def result(self):
        return keras.ops.convert_to_tensor(self.value)


def train(x, **options):
    return fit(model, kp.as_shard(x), kp.as_shard(y), batch_size=8, **options).history


x, y = data(32, seed=kp.rank())
model, seen = energy_model(), {}
metrics = ["mae", Largest()]
kp.compile(model, keras.optimizers.SGD(0.01), "mse", metrics, max_consecutive_skips=3)
seen["repaired"] = train(x * (1e3 if kp.rank() else 1))
seen["weights"] = [weight.tolist() for weight in model.get_weights()]
seen["promoted"] = promoted_layers(model)
x[8] = np.nan if kp.rank() else x[8]
seen["one bad batch"] = train(x, validation_data=(x, y))
x[10::8] = np.nan if kp.rank() else 0
try:
    train(x)
except kp.NonFiniteGradientsError as error:
    seen["error"] = str(error)
Path(sys.argv[1], f"{kp.rank()}.json").write_text(json.dumps(seen))
