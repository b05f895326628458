"""The program that test_sharded_jobs.py runs on every worker: `shard_cases.py FOLDER CASE...`.

Stock Keras is given the same models and optimizers, in one process.
"""

import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np

import kerasperf as kp

if __name__ == "__main__":
    kp.init("float32", timeout=120)
    sys.path.insert(0, str(Path(__file__).parents[2]))

import keras
from backends import own_step
from contract.job_parts import adagrad, adam, train, weights
from keras import callbacks, ops, optimizers
from toy import data, dense_model, embedding_model, token_data

from kerasperf.backend.adapter import Adapter
from kerasperf.distribute.cluster import fetching
from kerasperf.optimizers.distributed import driver_of
from kerasperf.optimizers.l2 import WithL2
from kerasperf.optimizers.update import rows


class Normalized(optimizers.Optimizer):
    """A user's class, whose step needs a whole tensor, and whose slots are in a dict."""

    def build(self, variables):
        super().build(variables)
        self.sums = {v.path: self.add_variable_from_reference(v, "sum") for v in variables}
        self.paths = [v.path for v in variables]

    def update_step(self, gradient, variable, learning_rate):
        total = self.sums[self.paths[self._get_variable_index(variable)]]
        self.assign_add(total, gradient)
        self.assign_sub(variable, learning_rate * total / ops.sqrt(ops.sum(ops.square(total))))


class Coupled(optimizers.SGD):
    """One whose step for a weight depends on the gradients of those before it."""

    def build(self, variables):
        super().build(variables)
        self.seen = self.add_variable((), name="seen")

    def update_step(self, gradient, variable, learning_rate):
        self.assign_add(self.seen, ops.sum(ops.abs(gradient)))
        super().update_step(gradient / self.seen, variable, learning_rate)


def _sparing(optimizer):
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


def _two():
    first, rest = optimizers.Adam(0.1, global_clipnorm=0.5), optimizers.SGD(0.1, 0.9, clipnorm=0.3)
    return optimizers.MultiOptimizer(lambda v: first if "kernel" in v.path else rest)


OPTIMIZERS = {
    "AdamW": lambda: _sparing(optimizers.AdamW(0.1, weight_decay=0.5, clipnorm=0.5)),
    "LARC": lambda: kp.optimizers.LARC(optimizers.SGD(0.1, 0.9, global_clipnorm=0.5), 0.1),
    "NovoGrad": lambda: kp.optimizers.NovoGrad(0.1, weight_decay=0.1),
    "WithL2": lambda: WithL2(optimizers.SGD(0.1, 0.9, global_clipnorm=0.5), 0.5, "bias"),
    "Normalized": lambda: Normalized(0.1),
    "Coupled": lambda: Coupled(0.1, 0.9),
    "MultiOptimizer": _two,
    "overwriting": lambda: optimizers.Nadam(0.1, use_ema=True, ema_overwrite_frequency=2),
    **{
        name: lambda name=name: getattr(optimizers, name)(0.05)
        for name in (
            *("Adadelta", "Adafactor", "Adagrad", "Adamax", "Ftrl", "Lamb", "Lion", "Muon"),
            *("RMSprop", "ScheduleFreeAdamW", "SGD"),
        )
    },
}
FEW = list(OPTIMIZERS)[:6]


def own_loop(optimizer, ranks, seed=0):
    """Three steps on the mean of these ranks' gradients. Returns the weights."""
    rng = np.random.default_rng(seed)
    shapes = {"kernel": (5, 3), "bias": (3,), "other_kernel": (3, 4), "gain": ()}
    variables = [keras.Variable(np.float32(rng.normal(size=s)), name=n) for n, s in shapes.items()]
    variables[2].constraint = keras.constraints.MaxNorm(1.0)
    for step in range(3):
        draws = [np.random.default_rng([step, rank]) for rank in ranks]
        means = [np.mean([d.normal(size=s) for d in draws], 0) for s in shapes.values()]
        optimizer.apply([ops.convert_to_tensor(np.float32(m)) for m in means], variables)
    return [variable.numpy().tolist() for variable in variables]


def _optimizers(names):
    found = {}
    for name in names:
        optimizer = kp.DistributedOptimizer(OPTIMIZERS[name](), shard_optimizer=True)
        values = own_loop(optimizer, [kp.rank()])
        found[name] = {"weights": values, "is_sharded": driver_of(optimizer).is_sharded}
        if kp.rank() == 0:  # here, since Keras's ScheduleFreeAdamW differs by backend
            found[name]["stock"] = own_loop(OPTIMIZERS[name](), range(kp.size()))
    return found


def few_optimizers():
    return _optimizers(FEW)


def other_optimizers():
    return _optimizers([name for name in OPTIMIZERS if name not in FEW])


def folder():
    return Path(sys.argv[1])


def slot_values(model):
    slots = [v for v in model.optimizer.variables if v.name.endswith(("momentum", "velocity"))]
    return sum(int(np.prod(v.numpy().shape)) for v in slots)


def with_an_overflow():
    x, y = data(36)
    x[13] = np.inf  # in the second update of an epoch
    return x, y


def fitted():
    """It is also saved by rank 0 alone: within an epoch, and when the others have ended."""
    model = dense_model(seed=kp.rank())
    options = {"accumulation_steps": 2, "loss_scale": "logmax", "on_overflow": "raise"}
    kp.compile(model, adam(), "mse", shard_optimizer=True, **options)

    class Save(callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if kp.rank() == 0 and batch == 2 and not (folder() / "first.keras").exists():
                self.model.save(folder() / "first.keras")

    watching = [Save(), callbacks.SwapEMAWeights()]
    found = train(model, with_an_overflow(), 2, callbacks=watching, validation_data=data(6, 1))
    AT_THE_END.append(lambda: kp.rank() or model.save(folder() / "last.keras"))
    return {**found, "slots": slot_values(model), "skipped": model.optimizer.skipped_steps}


@mock.patch.object(rows, "FEWEST_VALUES", 1)
def sharded_midway():
    """As the memory plan does it, for a table that was updated by rows until then."""
    model = embedding_model(kp.rank(), 1000)
    kp.compile(model, adagrad(), "mse")
    driver, before = driver_of(model.optimizer), []

    def shard(epoch, logs):
        before.append([driver.can_shard, driver.is_sharded])
        if not driver.is_sharded:
            driver.shard()
            Adapter.of(model).remake()

    found = train(model, token_data(24, 0, 1000), callbacks=[callbacks.LambdaCallback(None, shard)])
    return {**found, "before": before, "values": model.optimizer.variables[-3].numpy().size}


def lazy_rows():
    model = embedding_model(kp.rank(), 41)
    kp.compile(model, kp.optimizers.LazyAdam(0.1), "mse", shard_optimizer=True, jit_compile=True)
    return train(model, token_data(24, 0, 41))


def narrow(epochs, batch_size, name, **options):
    """A model with 16-bit weights, which goes on from the checkpoints of that name."""
    model = dense_model(dtype="bfloat16")
    kp.compile(model, optimizers.Adam(0.01, epsilon=1e-3), "mse", **options)
    checkpoint = kp.callbacks.Checkpoint(name, every=1000)
    model.fit(*data(12), batch_size, epochs, 0, [checkpoint], shuffle=False)
    return model


def resumed():
    """The test has written the first epoch's checkpoint with one worker, and will run the last."""
    model = narrow(2, 12 // kp.size(), folder() / "checkpoints", shard_optimizer=True)
    model.save_weights(folder() / "by_all.weights.h5")
    return {"weights": weights(model), "slots": slot_values(model)}


class OwnStep(keras.Model):
    """It has no weights until its first step."""

    def __init__(self):
        super().__init__()
        starts = (keras.initializers.GlorotUniform(seed) for seed in (0, 1))
        self.both = [keras.layers.Dense(2, "tanh", kernel_initializer=start) for start in starts]

    def call(self, inputs):
        return self.both[1](self.both[0](inputs))

    train_step = own_step


def own_step_by_batch():
    model, (x, y) = OwnStep(), data(12)
    optimizer = kp.DistributedOptimizer(adam(), compression="float16", shard_optimizer=True)
    model.compile(optimizer, "mse")
    for _ in range(3):
        model.train_on_batch(*kp.shard((x, y)))
    if kp.rank() == 1:
        model.save_weights(folder() / "own.weights.h5")
    return {"weights": weights(model), "slots": slot_values(model)}


def loaded_on_rank_0():
    model = dense_model(seed=kp.rank())
    kp.compile(model, adam(), "mse", shard_optimizer=True)
    model.optimizer.build(model.trainable_weights)
    if kp.rank() == 0:
        model.load_weights(folder() / "stock.weights.h5")
    found = train(model, data(36))
    try:
        with kp.alone():
            model.train_on_batch(*data(4))
    except kp.JobError as error:
        found["alone"] = str(error)
    return found


AT_THE_END = []

if __name__ == "__main__":
    fetching._BYTES_A_CALL = 104  # as a large state travels, in pieces that cut its arrays
    results = {name: globals()[name]() for name in sys.argv[2:]}
    (folder() / f"{kp.rank()}.json").write_text(json.dumps(results))
    for call in AT_THE_END:
        call()
