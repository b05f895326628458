"""A GAN in float16 that learns to draw points on a ring. It runs on the TensorFlow backend.

The model has its own `compile` and `train_step`, and two optimizers. `kp.compile` gives each
optimizer a loss scale, and in a job averages its gradients over the workers.

    python examples/gan.py
    kerasperf launch --workers=2 examples/gan.py
"""

import kerasperf as kp

kp.init()

import keras
import numpy as np
import tensorflow as tf
from keras import layers

NOISE = 8


def network(inputs, outputs):
    hidden = [layers.Dense(64, activation="leaky_relu") for _ in range(2)]
    last = layers.Dense(outputs, dtype="float32")
    return keras.Sequential([keras.Input((inputs,)), *hidden, last])


class GAN(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator, self.discriminator = network(NOISE, 2), network(2, 1)
        self.seeds = keras.random.SeedGenerator(0)

    def compile(self, d_optimizer, g_optimizer):
        super().compile()
        self.d_optimizer, self.g_optimizer = d_optimizer, g_optimizer

    def draw(self, count):
        return self.generator(keras.random.normal((count, NOISE), seed=self.seeds))

    def train_step(self, real):
        with tf.GradientTape(persistent=True) as tape:
            on_real = self.discriminator(real)
            on_fake = self.discriminator(self.draw(tf.shape(real)[0]))
            d_loss = tf.reduce_mean(tf.nn.softplus(-on_real) + tf.nn.softplus(on_fake))
            g_loss = tf.reduce_mean(tf.nn.softplus(-on_fake))
            d_scaled = self.d_optimizer.scale_loss(d_loss)  # float16 needs this in any own step
            g_scaled = self.g_optimizer.scale_loss(g_loss)
        d_weights = self.discriminator.trainable_weights
        g_weights = self.generator.trainable_weights
        d_gradients = tape.gradient(d_scaled, d_weights)
        g_gradients = tape.gradient(g_scaled, g_weights)
        self.d_optimizer.apply(d_gradients, d_weights)
        self.g_optimizer.apply(g_gradients, g_weights)
        return {"d_loss": d_loss, "g_loss": g_loss}


def adam():
    return keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.004, 2000), beta_1=0.5)


keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
angles = rng.uniform(0, 2 * np.pi, 25_600)
ring = np.stack([np.cos(angles), np.sin(angles)], axis=1) * rng.normal(2, 0.1, (len(angles), 1))

gan = GAN()
kp.compile(gan, d_optimizer=adam(), g_optimizer=adam())
gan.fit(ring.astype("float32"), batch_size=64 // kp.size(), epochs=5, verbose=2)

x, y = np.transpose(gan.draw(1000))
on_the_ring = np.mean(np.abs(np.hypot(x, y) - 2) < 0.3)
by_direction = np.histogram(np.arctan2(y, x), bins=8, range=(-np.pi, np.pi))[0]
print(f"Points on the ring: {on_the_ring:.0%}. In each eighth of it: {by_direction}")
