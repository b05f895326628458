"""Fine-tunes a pretrained ResNet18 from KerasHub to tell drawn shapes apart, from 96 pictures.

It needs `pip install ".[hub]" "keras-hub<0.26"`, and downloads 47 MB once.

    python examples/keras_hub_fine_tuning.py
"""

import kerasperf as kp

kp.init(precision="float32")  # on a GPU, leave the precision out

import keras
import keras_hub
import numpy as np
from PIL import Image, ImageDraw

CORNERS = [3, 4, 50]  # triangles, squares and circles

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)


def pictures(count):
    """Shapes of any colour, place, size and angle."""
    images, labels = [], np.arange(count) % len(CORNERS)
    for label in labels:
        image = Image.new("RGB", (64, 64), tuple(rng.integers(0, 100, 3)))
        circle = [*rng.uniform(24, 40, 2), rng.uniform(14, 24)]
        colour = tuple(rng.integers(128, 256, 3))
        ImageDraw.Draw(image).regular_polygon(circle, CORNERS[label], rng.uniform(0, 360), colour)
        images.append(image)
    return (np.array(images, "float32") - 115) / 58, labels  # about as ImageNet's were scaled


backbone = keras_hub.models.Backbone.from_preset("hf://timm/resnet18.a1_in1k")
for layer in backbone.layers:  # the last stack learns, and batch norm keeps ImageNet's statistics
    layer.trainable = layer.name.startswith("stack3") and isinstance(layer, keras.layers.Conv2D)
head = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(len(CORNERS), "softmax")]
model = kp.accelerate(keras.Sequential([keras.Input((64, 64, 3)), backbone, *head]))

optimizer = keras.optimizers.AdamW(5e-4)
kp.compile(model, optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(*pictures(96), batch_size=16, epochs=5, verbose=2)
loss, accuracy = model.evaluate(*pictures(96), batch_size=16, verbose=0)
print(f"Accuracy on new pictures: {accuracy:.0%}")
