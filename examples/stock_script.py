"""A stock Keras script with kerasperf in two lines: `kp.init()`, and `kp.compile` for `compile`.

It learns to tell noisy pictures of a horizontal bar, a vertical bar and a cross apart.

    python examples/stock_script.py
    kerasperf launch --workers=2 examples/stock_script.py
"""

import kerasperf as kp

kp.init()  # the first line; it goes before Keras is imported

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
labels = rng.integers(0, 3, 2000)
images = rng.normal(0, 0.5, (2000, 12, 12, 1)).astype("float32")
for image, label in zip(images, labels, strict=True):
    image[rng.integers(12), :] += label != 1
    image[:, rng.integers(12)] += label != 0

model = keras.Sequential(
    [
        keras.Input((12, 12, 1)),
        layers.Conv2D(16, 5, padding="same", activation="relu"),
        layers.Conv2D(16, 3, activation="relu"),
        layers.GlobalMaxPooling2D(),
        layers.Dense(3, activation="softmax"),
    ]
)
optimizer = keras.optimizers.Adam(0.005)
kp.compile(model, optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])  # the second
model.fit(images[:1600], labels[:1600], batch_size=32, epochs=6, verbose=2)
loss, accuracy = model.evaluate(images[1600:], labels[1600:], verbose=0)
print(f"Accuracy on new pictures: {accuracy:.0%}")
