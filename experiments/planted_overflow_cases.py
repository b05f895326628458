"""Small models that train in float32, each with one ordinary fault in float16."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers, ops

ROWS = 1024


@dataclasses.dataclass
class Case:
    """A model that is built under the policy in force, and the name at which the fault is."""

    model: keras.Model
    x: Any
    y: Any
    culprit: str
    loss: Any = "mse"


def noisy(rng: np.random.Generator, features: np.ndarray) -> np.ndarray:
    """Labels that depend on the features, and that no model can match exactly."""
    features = (features - features.mean(0)) / features.std(0)
    signal = features @ rng.normal(size=(features.shape[1], 1)) / np.sqrt(features.shape[1])
    return (signal + 0.5 * rng.normal(size=signal.shape)).astype("f4")


def head(x: Any) -> Any:
    return layers.Dense(1, name="head")(layers.Dense(8, "tanh", name="hidden")(x))


def unscaled_features(rng: np.random.Generator) -> Case:
    x = (rng.uniform(size=(ROWS, 4)) * [5, 100, 3000, 900_000]).astype("f4")
    inputs, normalize = keras.Input((4,)), layers.Normalization(name="normalize")
    normalize.adapt(x)
    return Case(keras.Model(inputs, head(normalize(inputs))), x, noisy(rng, x), "normalize")


def large_labels(rng: np.random.Generator) -> Case:
    x, inputs = rng.normal(size=(ROWS, 4)).astype("f4"), keras.Input((4,))
    price = layers.Rescaling(100_000, 300_000, name="price")(head(inputs))
    return Case(keras.Model(inputs, price), x, 100_000 * noisy(rng, x) + 300_000, "price", "mae")


def attention_logits(rng: np.random.Generator) -> Case:
    x, inputs = rng.normal(0, 400, (ROWS, 4, 8)).astype("f4"), keras.Input((4, 8))
    attended = layers.Attention(name="attention")([layers.Dense(8, name="query")(inputs), inputs])
    mixed = layers.LayerNormalization()(layers.Add()([inputs, attended]))
    model = keras.Model(inputs, head(layers.GlobalAveragePooling1D()(mixed)))
    return Case(model, x, noisy(rng, x.mean(1)), "attention")


class Standardize(layers.Layer):
    def call(self, x: Any) -> Any:
        centred = x - ops.mean(x, -1, keepdims=True)
        return centred * ops.rsqrt(ops.mean(ops.square(centred), -1, keepdims=True) + 1e-3)


def variance(rng: np.random.Generator) -> Case:
    """No update is skipped: the output is zero, and the gradients are finite."""
    x, inputs = rng.normal(0, 2000, (ROWS, 8)).astype("f4"), keras.Input((8,))
    standard = Standardize(name="standardize")(layers.Dense(16, name="project")(inputs))
    return Case(keras.Model(inputs, head(standard)), x, noisy(rng, x), "standardize")


class Sampling(layers.Layer):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.seed_generator = keras.random.SeedGenerator(1337)

    def call(self, inputs: Any) -> Any:
        z_mean, z_log_var = inputs
        epsilon = keras.random.normal(ops.shape(z_mean), seed=self.seed_generator)
        return z_mean + ops.exp(0.5 * z_log_var) * ops.cast(epsilon, z_mean.dtype)


class VAE(keras.Model):
    """Written as such examples are: the step takes the divergence itself, and scales no loss."""

    def __init__(self, encoder: keras.Model, decoder: keras.Model) -> None:
        super().__init__(name="vae")
        self.encoder, self.decoder = encoder, decoder
        self.loss_tracker = keras.metrics.Mean(name="loss")
        self.built = True

    @property
    def metrics(self) -> list[keras.metrics.Metric]:
        return [self.loss_tracker]

    def call(self, data: Any) -> Any:
        z_mean, z_log_var, z = self.encoder(data)
        return z_mean, z_log_var, self.decoder(z)

    def total_loss(self, data: Any, z_mean: Any, z_log_var: Any, decoded: Any) -> Any:
        errors = ops.sum(ops.square(ops.cast(data, decoded.dtype) - decoded), axis=1)
        divergence = -0.5 * (1 + z_log_var - ops.square(z_mean) - ops.exp(z_log_var))
        return ops.mean(errors) + ops.mean(ops.sum(divergence, axis=1))

    def train_step(self, *arguments: Any) -> Any:
        return self.on_jax(*arguments) if len(arguments) == 2 else self.on_tensorflow(*arguments)

    def on_tensorflow(self, data: Any) -> Any:
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = self.total_loss(data, *self(data))
        gradients = tape.gradient(loss, self.trainable_weights)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
        self.loss_tracker.update_state(loss)
        return {"loss": self.loss_tracker.result()}

    def on_jax(self, state: Any, data: Any) -> Any:
        import jax

        def loss_of(trainable: Any) -> Any:
            outputs, others = self.stateless_call(trainable, state[1], data)
            return self.total_loss(data, *outputs), others

        (loss, others), gradients = jax.value_and_grad(loss_of, has_aux=True)(state[0])
        trainable, slots = self.optimizer.stateless_apply(state[2], gradients, state[0])
        sums = self.loss_tracker.stateless_update_state(state[3], loss)
        return {"loss": self.loss_tracker.stateless_result(sums)}, (trainable, others, slots, sums)


def vae_exp(rng: np.random.Generator) -> Case:
    x, inputs = rng.uniform(0, 16, (ROWS, 16)).astype("f4"), keras.Input((16,))
    hidden = layers.Dense(16, "relu", name="hidden")(inputs)
    z_mean, z_log_var = (layers.Dense(4, name=name)(hidden) for name in ("z_mean", "z_log_var"))
    z = Sampling(name="sampling")([z_mean, z_log_var])
    encoder = keras.Model(inputs, [z_mean, z_log_var, z], name="encoder")
    decoder = keras.Sequential([keras.Input((4,)), layers.Dense(16, name="decoded")])
    return Case(VAE(encoder, decoder), x, None, "z_log_var", None)


def small_epsilon(rng: np.random.Generator) -> Case:
    counts, inputs = rng.poisson(0.5, (ROWS, 4)).astype("f4"), keras.Input((4,))
    shares = layers.Lambda(lambda x: x / (ops.sum(x, -1, keepdims=True) + 1e-8), name="shares")
    return Case(keras.Model(inputs, head(shares(inputs))), counts, noisy(rng, counts), "shares")


def long_sum(rng: np.random.Generator) -> Case:
    """The sum is an operation of the Functional model, and no layer."""
    levels, inputs = rng.uniform(100, 255, (ROWS, 1, 2)), keras.Input((512, 2))
    x = (levels + rng.normal(0, 10, (ROWS, 512, 2))).astype("f4")
    total = ops.sum(layers.Dense(4, name="mix")(inputs), axis=1)
    model = keras.Model(inputs, head(layers.BatchNormalization(name="norm")(total / 512)))
    name = next(one.name for one in model.operations if type(one).__name__ == "Sum")
    return Case(model, x, noisy(rng, levels[:, 0]), name)


class MaskedPooling(layers.Layer):
    def call(self, values: Any, scores: Any, present: Any) -> Any:
        return ops.sum(values * ops.softmax(scores + (1 - present) * -1e9, axis=1), axis=1)


def large_mask(rng: np.random.Generator) -> Case:
    x = rng.normal(size=(ROWS, 6, 4)).astype("f4")
    present = (np.arange(6)[:, None] < rng.integers(1, 7, (ROWS, 1, 1))).astype("f4")
    values, mask = keras.Input((6, 4)), keras.Input((6, 1))
    pooled = MaskedPooling(name="pool")(values, layers.Dense(1, name="score")(values), mask)
    y = noisy(rng, (x * present).sum(1) / present.sum(1))
    return Case(keras.Model([values, mask], head(pooled)), [x, present], y, "pool")


def log_in_loss(rng: np.random.Generator) -> Case:
    x, inputs = rng.normal(0, 8, (ROWS, 8)).astype("f4"), keras.Input((8,))
    y = np.eye(4, dtype="f4")[(x[:, :4] + rng.normal(0, 8, (ROWS, 4))).argmax(1)]
    model = keras.Model(inputs, layers.Dense(4, "softmax", name="classes")(inputs))
    return Case(model, x, y, "classes", lambda y, p: -ops.sum(y * ops.log(p), axis=-1))


class Distance(layers.Layer):
    def call(self, first: Any, second: Any) -> Any:
        return ops.sqrt(ops.sum(ops.square(first - second), -1, keepdims=True) + 1e-12)


def root_of_zero(rng: np.random.Generator) -> Case:
    """Only the backward pass fails, for the pairs that are the same."""
    first = rng.normal(size=(ROWS, 4)).astype("f4")
    second = np.where(rng.uniform(size=(ROWS, 1)) < 0.25, first, np.roll(first, 1, 0))
    pair, embed = [keras.Input((4,)), keras.Input((4,))], layers.Dense(4, name="embed")
    distance = Distance(name="distance")(*map(embed, pair))
    y = noisy(rng, np.linalg.norm((first - second)[:, :2], axis=1, keepdims=True))
    model = keras.Model(pair, layers.Dense(1, name="head")(distance))
    return Case(model, [first, second], y, "distance")


class Energy(keras.Model):
    def __init__(self) -> None:
        super().__init__(name="energy")
        self.bands, self.head = layers.Dense(4, name="bands"), layers.Dense(1, name="head")

    def call(self, x: Any) -> Any:
        return self.head(ops.log(1 + ops.square(self.bands(x))) / 10)


def own_call(rng: np.random.Generator) -> Case:
    x, model = rng.normal(0, 300, (ROWS, 4)).astype("f4"), Energy()
    model(x[:1])
    return Case(model, x, noisy(rng, np.abs(x[:, :1])), "energy")


CASES: dict[str, Callable[[np.random.Generator], Case]] = {
    "Features above 65,504": unscaled_features,
    "Labels above 65,504": large_labels,
    "Attention logits": attention_logits,
    "A variance": variance,
    "A VAE's `exp`, in its own step": vae_exp,
    "An epsilon of 1e-8, in a Lambda": small_epsilon,
    "A sum over a long axis": long_sum,
    "A mask of -1e9": large_mask,
    "A logarithm in the loss": log_in_loss,
    "A root of zero, backward": root_of_zero,
    "A square in a model's own `call`": own_call,
}
