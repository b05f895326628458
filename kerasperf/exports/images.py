"""From images to class names."""

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from kerasperf.data.images.decode import decode_window
from kerasperf.data.images.transform import ImageTransform
from kerasperf.data.images.views import Draws, View
from kerasperf.exports.image_bytes import decode_upright
from kerasperf.exports.pipeline import Pipeline


def pipeline(
    model: keras.Model, transform: ImageTransform, class_names: Sequence[str], *, portable: bool
) -> Pipeline:
    """Takes the bytes of image files, or if `portable` their pixels: only TensorFlow decodes."""
    view = View(transform, training=False, dtype="float32")

    def classify(inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        images = _from_pixels(inputs, view) if portable else _from_bytes(inputs, view)
        chances = tf.nn.softmax(tf.cast(model(images, training=False), tf.float32))
        names = tf.constant([name.encode(errors="backslashreplace") for name in class_names])
        best = tf.argmax(chances, axis=1, output_type=tf.int32)
        return {"classes": tf.gather(names, best), "probabilities": chances}

    prepared = keras.InputSpec("float32", (None, *transform.shape), name="images")
    if not portable:
        files = tf.TensorSpec([None], tf.string, "files")
        return Pipeline(model, prepared, classify, (files,), (), "classify_files")
    chance = np.random.default_rng(0)
    shapes = [(1, transform.size, transform.size, 3), (2, 37, 50, 3)]
    return Pipeline(
        model,
        prepared,
        classify,
        (tf.TensorSpec([None, None, None, 3], tf.uint8, "pixels"),),
        tuple({"pixels": chance.integers(0, 256, shape, np.uint8)} for shape in shapes),
        "classify_pixels",
        requirements=("pillow",),
        settings={"least_side": view.least_image},
    )


def _no_draws() -> Draws:
    """The evaluation view takes nothing at random."""
    return Draws(*(tf.zeros(shape, tf.int32) for shape in ([2], [], [3])))


def _from_bytes(files: tf.Tensor, view: View) -> tf.Tensor:
    """The ops of `kerasperf predict`, with TensorFlow's decoders where that calls Pillow."""

    def load(data: tf.Tensor) -> tf.Tensor:
        index, boxes, draws = tf.constant(0), tf.zeros([1, 0, 4]), _no_draws()

        def otherwise() -> tuple[tf.Tensor, tf.Tensor]:
            return view.crop(decode_upright(data, view.least_image), boxes, draws), index

        return view.finish(decode_window(data, index, boxes, draws, view, otherwise)[0], draws)

    return tf.map_fn(load, files, fn_output_signature=tf.TensorSpec(view.transform.shape))


def _from_pixels(pixels: tf.Tensor, view: View) -> tf.Tensor:
    """The evaluation view, with the resizing as two matrix products.

    LiteRT has no resizing that smooths, and without that a photograph's answer changes.
    """
    transform, size = view.transform, view.transform.size
    window = view.window(tf.shape(pixels)[1:], tf.zeros([1, 0, 4]), _no_draws())
    top, left, side = window[0], window[1], window[2]
    square = tf.cast(pixels[:, top : top + side, left : left + side], tf.float32)
    batch, weights = pixels.shape[0] or -1, _triangle_filter(side, size)
    rows = tf.matmul(weights[None], tf.reshape(square, [batch, side, side * 3]))
    rows = tf.transpose(tf.reshape(rows, [batch, size, side, 3]), [0, 2, 1, 3])
    columns = tf.matmul(weights[None], tf.reshape(rows, [batch, side, size * 3]))
    images = tf.transpose(tf.reshape(columns, [batch, size, size, 3]), [0, 2, 1, 3])
    images = (images - transform.mean) * (1 / np.array(transform.std, np.float32))
    is_first = transform.data_format == "channels_first"
    return tf.transpose(images, [0, 3, 1, 2]) if is_first else images


def _triangle_filter(side: tf.Tensor, size: int) -> tf.Tensor:
    """(size, side): each new pixel's share of each old one, as bilinear antialiasing has it."""
    step = tf.cast(side, tf.float32) / size
    centres = (np.arange(size, dtype=np.float32)[:, None] + 0.5) * step
    distances = tf.abs(tf.cast(tf.range(side), tf.float32)[None] + 0.5 - centres)
    weights = tf.nn.relu(1 - distances / tf.maximum(step, 1.0))
    return weights / tf.reduce_sum(weights, axis=1, keepdims=True)
