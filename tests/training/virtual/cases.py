"""Fits with four virtual workers. As a script, a process writes what the named cases give."""

import hashlib
import json
import sys
from pathlib import Path

import kerasperf as kp

if __name__ == "__main__":
    kp.init(precision="float32", virtual_workers=4, intra_op_threads=1, inter_op_threads=1)
    sys.path.insert(0, str(Path(__file__).parents[2]))

import keras
import numpy as np
import toy
from backends import ON_JAX, own_step
from contract import whole_batch
from keras import layers, ops
from stopped_fits import At, Crash
from training.overflow import faults

RNG = np.random.default_rng(0)
IMAGES, LABELS = RNG.normal(size=(43, 6, 6, 3)).astype("f4"), RNG.integers(0, 3, 43)
X, Y = toy.data(43)


def bits(model, **more):
    variables = [*model.variables, *model.optimizer.variables]
    found = [hashlib.sha256(variable.numpy().tobytes()).hexdigest()[:8] for variable in variables]
    return {"bits": found, "updates": int(model.optimizer.iterations), **more}


def fitted(model, *data, **options):
    history = model.fit(*data, **{"epochs": 2, "verbose": 0, **options}).history
    return bits(model, history=history)


def convnet(**options):
    """It is large enough for its gradient to travel in slices."""
    keras.config.set_dtype_policy("mixed_float16")
    model = keras.Sequential(
        [
            keras.Input((6, 6, 3)),
            layers.RandomFlip(),
            layers.Conv2D(8, 3),
            layers.BatchNormalization(),
            layers.Flatten(),
            layers.Dropout(0.3),
            layers.Dense(131, "relu"),
            layers.Dense(3, "softmax", dtype="float32"),
        ]
    )
    optimizer = kp.DistributedOptimizer(
        keras.optimizers.Adam(0.01, global_clipnorm=1), initial_scale=2**17, dynamic_growth_steps=3
    )
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"], **options)
    return model


def images(callbacks=(), **options):
    model, throughput = convnet(**options), kp.callbacks.Throughput(verbose=False)
    found = fitted(
        model,
        IMAGES,
        LABELS,
        batch_size=3,
        epochs=4,
        validation_data=(IMAGES[:17], LABELS[:17]),
        callbacks=[throughput, *callbacks],
    )
    names = ("loss", "accuracy", "val_loss", "val_accuracy")
    found["history"] = {name: found["history"][name] for name in names}
    counts = {name: throughput.summary[name] for name in ("steps", "samples", "skipped_steps")}
    return {**found, **counts}


def images_compiled():
    return images(jit_compile=True, steps_per_execution=2)


def interrupted():
    """The job of four stops, then that of one; that of three ends it."""
    crash = At(*{4: (2, 1), 1: (3, 3)}.get(kp.size(), ()))
    try:
        return images([kp.callbacks.Checkpoint(FOLDER / "interrupted", every=1), crash])
    except Crash:
        return crash.seen


def tokens():
    """Sparse gradients and a mask, on lengths that differ, from a generator."""

    def sentences():
        for step in range(15):
            ids = np.random.randint(0, 50, (2, 2 + step % 3))
            yield ids, ids % 3

    table = layers.Embedding(50, 4, mask_zero=True)
    model = keras.Sequential([keras.Input((None,), dtype="int32"), table, layers.Dense(3)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    kp.compile(model, kp.optimizers.LazyAdam(0.1), loss, accumulation_steps=2)
    return fitted(model, sentences(), epochs=1, shuffle=False)


def dense(*middle, **options):
    model = toy.dense_model(*middle)
    kp.compile(model, keras.optimizers.SGD(0.1, momentum=0.5), "mse", **options)
    return model


def pipeline():
    """A random op and a random layer, and after them a map that each process can skip."""
    import tensorflow as tf

    noise = layers.RandomBrightness(0.1, value_range=(-9, 9))
    data = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(43)
    data = data.map(lambda x, y: (x + tf.random.normal([4], 0, 0.1), y), num_parallel_calls=4)
    data = data.map(lambda x, y: (noise(x[None, None])[0, 0], y), num_parallel_calls=4)
    return fitted(dense(), data.batch(3).map(lambda x, y: (x / 2, y)).prefetch(9), shuffle=False)


def sharded_by_the_script():
    import tensorflow as tf

    data = kp.shard(tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(43).repeat())
    data = data.map(lambda x, y: (x / 2, y), num_parallel_calls=2).batch(3)
    return fitted(dense(), data, steps_per_epoch=3, shuffle=False)


class Augmented(keras.utils.PyDataset):
    def __init__(self):
        super().__init__(workers=2)
        self.order, self.rng = np.arange(42), np.random.default_rng(1)

    def __len__(self):
        return 14

    def __getitem__(self, index):
        rows = self.order.reshape(14, 3)[index]
        noise = np.random.normal(size=(3, 4)) + self.rng.normal(size=(3, 4))
        return X[rows] + 0.1 * noise.astype("f4"), Y[rows]

    def on_epoch_end(self):
        self.rng.shuffle(self.order)


def python_data():
    return fitted(dense(), Augmented(), steps_per_epoch=5, epochs=4)


def torch_data():
    import torch

    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 43

        def __getitem__(self, row):
            return torch.tensor(X[row]) + 0.1 * torch.randn(4), Y[row]

    keras.utils.set_random_seed(0)
    return fitted(dense(), torch.utils.data.DataLoader(Noisy(), 3, shuffle=True), shuffle=False)


def grain_data():
    import grain

    rows = grain.MapDataset.range(43).seed(1).shuffle()
    noisy = rows.random_map(lambda row, rng: (X[row] + rng.normal(size=4).astype("f4"), Y[row]))
    return fitted(dense(), noisy.batch(3), shuffle=False)


def odd_epochs():
    """Each begins with another worker."""
    return fitted(dense(), X, Y, batch_size=2, steps_per_epoch=7, epochs=3)


def one_batch():
    model = dense(layers.Dropout(0.5))
    losses = [float(model.train_on_batch(X[:rows], Y[:rows])) for rows in (10, 3, 8)]
    return bits(model, losses=losses)


class Twice(keras.Model):
    """Its second gradient depends on its first update, as a GAN's does. It also writes weights."""

    def __init__(self):
        super().__init__()
        self.inner = toy.dense_model()
        self.seen = self.add_weight((), "zeros", trainable=False)
        self.teacher = layers.Dense(1, trainable=False, kernel_initializer="zeros")
        self.teacher.build((1,))

    def call(self, x):
        return self.inner(x)

    def train_step(self, *arguments):
        first = own_step(self, *arguments)
        if not ON_JAX:
            self.seen.assign_add(ops.sum(arguments[0][1]))
            self.teacher.bias.assign_add([1])
        return own_step(self, *([first[1], arguments[1]] if ON_JAX else arguments))


def two_updates():
    model = Twice()
    model(X)
    is_stock = kp.virtual_size() == 1
    optimizer = keras.optimizers.SGD(0.1, momentum=0.5)
    model.compile(optimizer if is_stock else kp.DistributedOptimizer(optimizer))
    found = fitted(model, X, Y, batch_size=12 if is_stock else 3, shuffle=False)
    weights = [*model.trainable_weights, model.teacher.bias]
    return {**found, "weights": [weight.numpy().tolist() for weight in weights]}


class Draws(layers.Layer):
    """Sums the mean of the workers' draws, as statistics are averaged."""

    def __init__(self, seeded):
        super().__init__()
        self.seed = keras.random.SeedGenerator(1) if seeded or ON_JAX else None
        self.mean = self.add_weight((2000,), "zeros", trainable=False)

    def call(self, inputs, training=False):
        if training:
            self.mean.assign_add(keras.random.normal((2000,), seed=self.seed))
        return inputs


def draws():
    class Lazy(keras.Model):
        def build(self, shape):
            self.inner = [Draws(True), Draws(False), layers.Dense(2)]

        def call(self, x, training=False):
            return self.inner[2](
                self.inner[1](self.inner[0](x, training=training), training=training)
            )

    kp.compile(model := Lazy(), "sgd", "mse")
    found = fitted(model, X[:24], Y[:24], batch_size=2, epochs=3)
    return {**found, "variances": [float(np.var(one.mean.numpy())) for one in model.inner[:2]]}


def eager():
    return fitted(dense(layers.BatchNormalization(), layers.Dropout(0.5), run_eagerly=True), X, Y)


def repaired():
    keras.config.set_dtype_policy("mixed_float16")
    model = faults.energy_model()
    kp.compile(model, keras.optimizers.SGD(0.01), "mse")
    found = fitted(
        model, X * np.float32([[1]] * 20 + [[3000]] * 23), Y, batch_size=2, shuffle=False
    )
    return {**found, "types": [layer.compute_dtype for layer in model.layers]}


def refusals():
    def refusal(work):
        try:
            return work()
        except (kp.JobError, kp.InputError) as error:
            return str(error)

    def stateful():
        import tensorflow as tf

        noise = layers.Lambda(lambda x: x + tf.random.normal([5]), output_shape=(5,))
        return fitted(dense(noise), X, Y)

    def stray():
        seed = keras.random.SeedGenerator(0)
        noise = layers.Lambda(lambda x: x + keras.random.normal([5], seed=seed), output_shape=(5,))
        return fitted(dense(noise), X, Y)

    def own_loop():
        model = dense()
        model.optimizer.apply(model.get_weights(), model.trainable_weights)

    return {
        "own data": refusal(lambda: fitted(dense(), X + kp.rank(), Y + kp.rank())["updates"]),
        "own loop": refusal(own_loop),
        "draws": [] if ON_JAX else [refusal(stateful), refusal(stray)],
    }


def in_parts(case, accumulation_steps="1"):
    """One of the contract's hard losses and metrics, in the parts that it knows the whole of."""
    model, options, arrays = getattr(whole_batch, case)()
    steps = int(accumulation_steps)
    optimizer = kp.DistributedOptimizer(keras.optimizers.SGD(0.1), accumulation_steps=steps)
    toy.seeded(model).compile(optimizer, **options)
    parts = [(3, 1, 2, 2), (2, 1, 0, 0)] if steps == 1 else [[1] * 8, (1, 1, 0, 0, 1, 0, 0, 0)]
    ends = np.cumsum([0, *np.ravel(parts)]).tolist()
    spans = list(zip(ends, ends[1:], strict=False))
    evaluation = [(0, 3), (3, 4), (4, 6), (6, 8), (8, 10), (10, 11)]
    return bits(model, **whole_batch._run(model, arrays, spans, evaluation))


if __name__ == "__main__":
    FOLDER, results = Path(sys.argv[1]), {}
    for name in sys.argv[2:]:
        keras.config.set_dtype_policy("float32")
        keras.utils.set_random_seed(0)
        results[name] = globals()[name]() if name in globals() else in_parts(*name.split(":"))
    (FOLDER / f"{kp.rank()}of{kp.size()}.json").write_text(json.dumps(results))
