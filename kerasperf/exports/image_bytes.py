"""Decodes an image file in TensorFlow's graph and turns it upright, as Pillow would."""

import functools

import tensorflow as tf

# All that comes before the EXIF data of a JPEG, a PNG or a WebP. \C is any byte.
_UP_TO_EXIF = r"^\C*?(?:Exif\x00\x00|eXIf|EXIF\C{4})((?:II\x2a\x00|MM\x00\x2a)\C*)$"
_EXIF_BYTES = 2**16
_RATIOS = (1, 2, 4, 8)
_ENTRY_BYTES = 12  # a tag, a type, a count, and at byte 8 the value
_ORIENTATION = 0x0112
# For each orientation from 1 to 8: whether to transpose, then to flip the rows and the columns.
_TURNS = [[0, 0, 0], [0, 0, 1], [0, 1, 1], [0, 1, 0], [1, 0, 0], [1, 0, 1], [1, 1, 1], [1, 1, 0]]
# A GIF up to its first frame's block of options, and the block that follows.
_GIF_OPTIONS = r"^(GIF89a\C*?)!\C\x04\C{4}\x00([,!])"
# Places in a BMP file. Its palette follows the header, which begins with its own length.
_HEADER, _COMPRESSION, _MASKS = 14, 30, 54
_HAS_MASKS = 3


def decode_upright(data: tf.Tensor, enough: int) -> tf.Tensor:
    """The 8-bit RGB pixels of a JPEG, PNG, WebP, BMP or GIF. An op fails on anything else.

    A JPEG may be shrunk, to sides no less than `enough`.
    """
    pixels = tf.cond(tf.io.is_jpeg(data), lambda: _jpeg(data, enough), lambda: _other(data))
    turn = tf.gather(_TURNS, _orientation(data) - 1)
    pixels = tf.transpose(pixels, [turn[0], 1 - turn[0], 2])
    return tf.reverse(pixels, tf.where(turn[1:] > 0)[:, 0])


def _jpeg(data: tf.Tensor, enough: int) -> tf.Tensor:
    def at(ratio: int) -> tf.Tensor:
        return tf.io.decode_jpeg(data, channels=3, ratio=ratio, dct_method="INTEGER_ACCURATE")

    most = tf.reduce_min(tf.io.extract_jpeg_shape(data)[:2]) // enough
    choice = tf.reduce_sum(tf.cast(most >= _RATIOS[1:], tf.int32))
    return tf.switch_case(choice, [functools.partial(at, ratio) for ratio in _RATIOS])


def _other(data: tf.Tensor) -> tf.Tensor:
    opaque = tf.strings.regex_replace(data, _GIF_OPTIONS, r"\1\2", replace_global=False)
    pixels = tf.io.decode_image(opaque, expand_animations=False)  # or what is clear turns black
    return tf.cond(
        tf.strings.substr(data, 0, 2) == b"BM",
        lambda: _bitmap_colours(data, pixels),
        lambda: tf.gather(pixels, tf.where(tf.shape(pixels)[2] < 3, 0, [0, 1, 2]), axis=2),
    )


def _bitmap_colours(data: tf.Tensor, pixels: tf.Tensor) -> tf.Tensor:
    """TensorFlow takes a BMP's bytes for grey or for BGRA, whatever its palette or masks say."""
    head = tf.io.decode_raw(data, tf.uint8, fixed_length=2048)
    start = _HEADER + tf.cast(head[_HEADER], tf.int32)
    palette = tf.reshape(head[start : start + 1024], [256, 4])[:, 2::-1]
    masks = tf.cast(tf.reshape(head[_MASKS : _MASKS + 12], [3, 4]), tf.int32)
    masked = tf.gather([2, 1, 0, 3], tf.argmax(masks, axis=1))
    channels = tf.where(head[_COMPRESSION] == _HAS_MASKS, masked, [0, 1, 2])
    return tf.cond(
        tf.shape(pixels)[2] == 1,
        lambda: tf.gather(palette, tf.cast(pixels[..., 0], tf.int32)),
        lambda: tf.gather(pixels, channels, axis=2),
    )


def _orientation(data: tf.Tensor) -> tf.Tensor:
    """That of the first directory of tags; a thumbnail has its own. 1 if it is missing."""
    found = tf.strings.regex_replace(data, _UP_TO_EXIF, r"\1", replace_global=False)
    has_exif = tf.strings.length(found) < tf.strings.length(data)
    exif = tf.cast(tf.io.decode_raw(found, tf.uint8, fixed_length=_EXIF_BYTES), tf.int64)

    def number(places: tf.Tensor, size: int) -> tf.Tensor:
        steps = tf.range(size, dtype=tf.int64)
        digits = tf.gather(exif, tf.minimum(places[..., None] + steps, _EXIF_BYTES - 1))
        powers = tf.where(exif[0] == ord("I"), steps, size - 1 - steps)
        return tf.reduce_sum(tf.bitwise.left_shift(digits, 8 * powers), axis=-1)

    directory = number(tf.constant(4, tf.int64), 4)
    entries = directory + 2 + _ENTRY_BYTES * tf.range(number(directory, 2))
    values = number(entries + 8, 2)
    is_it = has_exif & (number(entries, 2) == _ORIENTATION) & (values <= len(_TURNS))
    return tf.maximum(tf.reduce_max(tf.where(is_it, values, 0)), 1)
