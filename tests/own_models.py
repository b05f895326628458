"""Models as users write them, for `--model=own_models:FUNCTION`."""

import keras
from keras import layers, ops


class Gain(keras.Layer):
    """It is not registered."""

    def __init__(self, factor=1.0, **options):
        super().__init__(**options)
        self.factor = factor

    def call(self, x):
        return x * self.factor


class Subclassed(keras.Model):
    def __init__(self, classes=3, **options):
        super().__init__(**options)
        self.convolution, self.last = layers.Conv2D(4, 3), layers.Dense(classes)

    def compile(self, optimizer, loss, *, metrics=None, **options):  # as KerasHub's
        super().compile(optimizer, loss, metrics=metrics, **options)

    def call(self, images):
        return ops.softmax(self.last(ops.mean(self.convolution(images / 255), axis=(1, 2))))


class Adversarial(keras.Model):
    def compile(self, d_optimizer, g_optimizer):
        super().compile()


def stack(*members, shape=(8, 8, 3), dtype=None):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *members])


def with_own_layers(num_classes):
    model = stack(
        layers.Lambda(lambda x: x / 127.5 - 1),
        Gain(2.0),
        layers.GlobalAveragePooling2D(),
        layers.Dense(num_classes, "softmax"),
    )
    model.compile("rmsprop", "hinge")
    return model


def unsavable():
    class Holder(keras.Layer):
        def __init__(self, thing):
            super().__init__()

        def call(self, x):
            return x

    return stack(Holder(object()), layers.Flatten(), layers.Dense(3))


def recommender():
    inputs = {
        "user": keras.Input((), dtype="int32", name="user"),
        "history": keras.Input((None,), name="history"),  # ids as floats, Keras's default
        "mask": keras.Input((None,), dtype="bool", name="mask"),
        "price": keras.Input((2,), name="price"),
    }
    seen = layers.Embedding(5000, 4)(inputs["history"])
    parts = [
        layers.Embedding(7, 4)(inputs["user"]),
        layers.GlobalAveragePooling1D()(seen, mask=inputs["mask"]),
        ops.log(inputs["price"]),
    ]
    scores = layers.Dense(3, name="scores")(layers.Concatenate()(parts))
    return keras.Model(inputs, {"scores": scores, "best": ops.argmax(scores, axis=1)})


def translator(vocabulary_size):
    from kerasperf.models.transformer import Transformer

    return Transformer(vocabulary_size, 8, 8, heads=1, depth=1)


def listener(classes, features):
    from kerasperf.models.jasper import Jasper

    return Jasper(((3, 8, 0.0), (3, 8, 0.0)), classes=classes, features=features)


def broken():
    return layers.Dense(1 // 0)


def needy(depth):
    return depth


def nothing():
    return None
