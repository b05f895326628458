"""The program that test_job.py runs on every worker: `job_cases.py FOLDER CASE...`."""

import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import numpy as np

import kerasperf as kp

if __name__ == "__main__":
    kp.init("float32", timeout=120)
    sys.path.insert(0, str(Path(__file__).parents[1]))

import keras
from backends import ON_JAX, HostReads, gradients_of, own_step, with_logs
from contract import job_ways_in
from contract.job_parts import (
    GLOBAL_BATCH,
    ROWS_EXAMPLES,
    adagrad,
    adam,
    dataset_of,
    sgd,
    train,
    weights,
)
from keras import ops, optimizers
from toy import Centering, data, dense_model, embedding_model, fit, seeded, token_data

from kerasperf import backend
from kerasperf.distribute import job
from kerasperf.distribute.exchange import buckets
from kerasperf.distribute.exchange.exchange import Slot
from kerasperf.models.transformer import Transformer
from kerasperf.optimizers.update import rows, update

in_waves = mock.patch.object(buckets, "WAVE_BYTES", 1)  # as a large model's gradients travel

# Each worker starts from other weights, and no case has a callback to mend that.


@in_waves
def plain_compile():
    model = dense_model(seed=kp.rank())
    model.get_layer("first").trainable = False
    model.compile(kp.DistributedOptimizer(sgd()), "mse", steps_per_execution=2)
    return train(model, data(36))


def sparse(route, vocabulary=100, **options):
    model = embedding_model(kp.rank(), vocabulary)
    kp.compile(model, adam(), "mse", sparse=route, **options)
    found = train(model, token_data(36, 0, vocabulary), options.get("accumulation_steps", 1))
    return {**found, "report": model.optimizer.exchange_report()}


@in_waves
def sparse_dense():
    return sparse("dense")


@mock.patch.object(rows, "FEWEST_VALUES", 1)
def by_rows():
    """As a big table is updated. Of the smaller one, so many rows are used that it goes whole."""

    def run(vocabulary, **options):
        model = embedding_model(kp.rank(), vocabulary)
        kp.compile(model, adagrad(), "mse", **options)
        arrays = token_data(ROWS_EXAMPLES, 0, vocabulary)
        with mock.patch.object(update, "apply_rows", wraps=update.apply_rows) as spy:
            found = train(model, arrays, options.get("accumulation_steps", 1))
        return {**found, "by_rows": spy.called}

    windows = {"jit_compile": True, "accumulation_steps": 2}
    return {"1000": run(1000), "999": run(999, **windows), "4": run(4)}


def sparse_gather():
    return sparse("gather")


def sparse_auto_small_table():
    return sparse("auto", vocabulary=4)


@in_waves
def xla_accumulating():
    return sparse("auto", jit_compile=True, accumulation_steps=2, loss_scale="dynamic")


@in_waves
def overflow_on_one_rank():
    x, y = data(36)
    x[GLOBAL_BATCH + 1] = np.inf  # rank 1's, in the second step
    model = dense_model(seed=kp.rank())
    kp.compile(model, sgd(), "mse", loss_scale="dynamic")
    found = train(model, (x, y))
    scaling = [model.optimizer.skipped_steps, model.optimizer.current_loss_scale]
    return {"weights": found["weights"], "scaling": scaling}


@in_waves
def unequal_batches():
    """Rank r has r + 1 examples in each step."""
    x, y = data(36)
    start, total = sum(range(kp.rank() + 1)), sum(range(kp.size() + 1))
    own = [i for i in range(36) if start <= i % total <= start + kp.rank()]
    model = dense_model(seed=kp.rank())
    kp.compile(model, sgd(), "mse", metrics=[keras.metrics.RootMeanSquaredError()])
    batch_losses, throughput = [], kp.callbacks.Throughput()
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: batch_losses.append(logs["loss"])
    )
    history = fit(
        model,
        x[own],
        y[own],
        batch_size=kp.rank() + 1,
        validation_data=kp.shard(data(7, 1), even=False),
        callbacks=[watch, throughput],
    )
    return {
        "weights": weights(model),
        "history": history.history,
        "batch_losses": batch_losses,
        "summary": throughput.summary,
    }


def sentences():
    """Pairs whose lengths differ by worker and by micro-batch; one row is all padding."""
    rng = np.random.default_rng(0)
    ids = rng.integers(4, 60, (2, 24, 8), "int32")
    lengths = np.where(np.arange(24) % 2, 2, rng.integers(5, 9, 24))
    lengths[3] = 0
    source, target = ids * (np.arange(8) < lengths[:, None])
    return (source, target), target


def transformer():
    shape = {"width": 8, "hidden_width": 8, "heads": 2, "depth": 1, "sharing": "embeddings"}
    model = Transformer(60, dropout=0.0, attention_dropout=0.0, relu_dropout=0.0, **shape)
    model(sentences()[0])
    rng = np.random.default_rng(0)  # each backend draws other numbers from a seed
    model.set_weights([rng.normal(0, 0.3, weight.shape) for weight in model.weights])
    return model


def uneven_tokens(route):
    model = transformer()
    optimizer, loss = kp.optimizers.LazyAdam(0.01, epsilon=1e-3), kp.models.TokenCrossentropy(0.1)
    kp.compile(model, optimizer, loss, sparse=route, accumulation_steps=2)
    return train(model, sentences(), micro_batches=2)


def uneven_tokens_dense():
    return uneven_tokens("dense")


def uneven_tokens_gather():
    return uneven_tokens("gather")


def mixed(precision, **options):
    keras.config.set_dtype_policy(precision)
    model = dense_model(seed=kp.rank())
    keras.config.set_dtype_policy("float32")
    kp.compile(model, sgd(), "mse", max_loss_scale=256, **options)
    return train(model, data(36))


def float16_compressed():
    return mixed("mixed_float16", compression="float16")


def bfloat16():
    return mixed("mixed_bfloat16")


@in_waves
def compression_extremes():
    """Gradients whose sum would overflow float16, or that would flush to zero in it."""
    shapes = [(2**16,), (2**16,), (2**16,), (50, 2), (3,)]
    slots = [Slot(f"v{i}", shape, "float32", i == 3) for i, shape in enumerate(shapes)]
    exchange = job.engine().exchange("extremes", slots, "auto", "float16")
    values = [6e4, 3e30, 1e-12, 0, np.inf if kp.rank() == 1 else 1]
    gradients = [
        ops.full(shape, float(v), "float32") for shape, v in zip(shapes, values, strict=True)
    ]
    gradients[3] = ops.pad(ops.full((1, 2), 6e5, "float32"), [[0, 49], [0, 0]])
    return [float(np.ravel(found)[0]) for found in exchange(gradients, 1, 1, 1, lambda: {3: 1})]


def missing_gradients():
    start = 1 if ON_JAX else 1 + kp.rank()  # an eager gradient of other weights would not count
    variables = [keras.Variable(np.float32([start])) for _ in range(3)]
    optimizer = kp.DistributedOptimizer(optimizers.SGD(1.0, weight_decay=0.5))
    optimizer.build(variables)

    def step():
        only_last = ops.array([6.0]) if kp.rank() == kp.size() - 1 else None
        optimizer.apply([ops.array([1.0]), only_last, None], variables)

    (step if ON_JAX else backend.tensors.traced(step))()
    return [float(variable[0]) for variable in variables]


def built_in_the_first_step():
    model = keras.Sequential([keras.layers.Dense(3), keras.layers.Dense(2)])
    model.compile(kp.DistributedOptimizer(sgd()), "mse")
    return train(model, data(24))["weights"]


def eager_first_step():
    model = dense_model(seed=kp.rank())
    model.compile(kp.DistributedOptimizer(optimizers.SGD(0.1)), "mse", run_eagerly=True)
    fit(model, *data(8))
    return weights(model)


def statistics_and_seeds():
    keras.utils.set_random_seed(0)
    dropout = keras.layers.Dropout(0.5)
    norm = keras.layers.BatchNormalization()
    model = dense_model(norm, keras.layers.ReLU(), Centering(), dropout, seed=kp.rank())
    kp.compile(model, sgd(), "mse", accumulation_steps=4)
    x, y = data(36)
    x[1] = np.nan
    found = train(model, (x, y))  # ends within a window
    return {
        "weights": found["weights"],
        "mask": np.asarray(dropout(np.ones(64), training=True)).tolist(),
    }


def evaluation():
    model = dense_model(seed=kp.rank())
    metrics = [keras.metrics.Precision(thresholds=0.3, name="precision"), "mae"]
    kp.compile(model, "sgd", "mse", metrics=metrics)
    x, y = data(25)
    batches = dataset_of((x, np.float32(y > 0)))
    one_batch = model.evaluate(kp.shard(batches.batch(25)), verbose=0, return_dict=True)
    arrays = [model.evaluate(*kp.shard((x[:n], np.float32(y[:n] > 0))), verbose=0) for n in (25, 1)]
    return [one_batch, model.evaluate(kp.shard(batches.batch(4)), verbose=0), *arrays]


def stops_and_files():
    """Under a plain `compile`, which must do all that `kp.compile` does."""
    folder = Path(sys.argv[1]) / f"files{kp.rank()}"
    folder.mkdir()
    model = dense_model(seed=kp.rank())
    model.compile(kp.DistributedOptimizer(optimizers.SGD(0.01)), "mse")
    steps = []

    def stop(batch, logs):
        steps.append(batch)
        model.stop_training = kp.rank() == 1 and len(steps) == 11

    # Alone, rank 0 would see its validation loss fall, and the others would see theirs rise.
    x, y = data(36)
    validation = (x, y if kp.rank() == 0 else -9 * y)
    callbacks = [
        keras.callbacks.ReduceLROnPlateau(patience=1, factor=0.5),
        keras.callbacks.ModelCheckpoint(folder / "best.keras"),
        keras.callbacks.CSVLogger(folder / "log.csv"),
        keras.callbacks.BackupAndRestore(folder / "backup", delete_checkpoint=False),
        keras.callbacks.LambdaCallback(on_train_batch_end=stop),
    ]
    options = {"batch_size": GLOBAL_BATCH // kp.size(), "validation_data": validation}
    history = fit(model, *kp.shard((x, y)), epochs=9, callbacks=callbacks, **options).history
    stopped_early = fit(
        model, *kp.shard((x, y)), epochs=9, callbacks=[keras.callbacks.EarlyStopping()], **options
    )
    model.save(folder.parent / "shared.keras")
    return {
        "steps": len(steps),
        "rates": history["learning_rate"],
        "epochs": len(stopped_early.epoch),
        "files": sorted(path.name for path in folder.iterdir()),
        "loads": weights(kp.load_model(folder.parent / "shared.keras")) == weights(model),
    }


def custom_step():
    class Custom(keras.Sequential):
        def train_step(self, *arguments):
            return with_logs(own_step(self, *arguments), rank=ops.array(kp.rank()))

    model = Custom([keras.Input((4,)), *dense_model(seed=kp.rank()).layers])
    kp.compile(model, sgd(), "mse", jit_compile=True)
    return train(model, data(36))


def loop_in_a_method():
    class Learner(keras.Sequential):
        def learn(self, x, y):
            variables = self.trainable_weights
            gradients = gradients_of(lambda: ops.mean((self(x) - y) ** 2), variables)
            self.own_optimizer.apply(gradients, variables)

    model = Learner([keras.Input((4,)), *dense_model(seed=kp.rank()).layers])
    model.own_optimizer = kp.DistributedOptimizer(optimizers.SGD(0.1))
    model.learn(*data(8))
    return weights(model)


def tagger(seed=0):
    layers = [keras.layers.Embedding(400, 3, mask_zero=True), keras.layers.Dense(5)]
    return seeded(keras.Sequential([keras.Input((None,), dtype="int32"), *layers]), seed)


def ragged_batch(step, rank):
    """Rank 0's are all of one shape, so it never traces again when the others do."""
    rng = np.random.default_rng([step, rank])
    ids = rng.integers(1, 400, (2 + rank * (step % 2), 3 + rank * step), "int32")
    ids[0, 2:] = 0
    return ids, ids % 5


def different_lengths():
    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return 4

        def __getitem__(self, step):
            return ragged_batch(step, kp.rank())

    model = tagger(kp.rank())
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    kp.compile(model, optimizers.SGD(0.5), loss, accumulation_steps=2)
    fit(model, Batches())
    return {"weights": weights(model), "report": model.optimizer.exchange_report()}


def host_reads():
    model, counter = embedding_model(), HostReads()
    kp.compile(model, sgd(), "mse", loss_scale="dynamic", accumulation_steps=2)
    fit(model, *token_data(20 * kp.size()), batch_size=2, callbacks=[counter])
    return counter.counts


def checkpointed(name, last_step=None):
    keras.utils.set_random_seed(0)
    model = dense_model(keras.layers.BatchNormalization(), keras.layers.Dropout(0.3))
    kp.compile(model, adam(), "mse", loss_scale="dynamic", accumulation_steps=2)
    steps = []

    def count(batch, logs):
        steps.append(batch)
        if len(steps) == last_step:
            os.kill(os.getpid(), signal.SIGKILL)

    callbacks = [
        keras.callbacks.LambdaCallback(on_train_batch_end=count),
        kp.callbacks.Checkpoint(Path(sys.argv[1]) / name, every=3),
    ]
    return {**train(model, data(60), callbacks=callbacks), "steps": len(steps)}


def uninterrupted():
    return checkpointed("whole")


def killed():
    return checkpointed("cut", last_step=5 if kp.rank() == 1 else None)


def resumed():
    return checkpointed("cut")


if __name__ == "__main__":
    cases = vars(job_ways_in) | globals()
    results = {name: cases[name]() for name in sys.argv[2:]}
    (Path(sys.argv[1]) / f"{kp.rank()}.json").write_text(json.dumps(results))
