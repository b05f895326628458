"""Makes small image data sets. Each class has its own colour, so a model can learn them."""

import colorsys
import io
from pathlib import Path

import numpy as np
from PIL import Image


def class_names(classes):
    """`classes` itself if it is a list of names, or that many names in sorted order."""
    return [f"class{n:03d}" for n in range(classes)] if isinstance(classes, int) else list(classes)


def class_colour(label, classes):
    return np.array(colorsys.hsv_to_rgb(label / classes, 0.8, 0.85)) * 255


def encode(pixels, format="JPEG", **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    data = io.BytesIO()
    image.save(data, format, **options)
    return data.getvalue()


def _examples(classes, per_class, size, seed):
    random = np.random.default_rng(seed)
    names = class_names(classes)
    for number in range(per_class):
        for label, name in enumerate(names):
            pixels = class_colour(label, len(names)) + random.normal(0, 12, (size, size, 3))
            yield name, label, number, encode(pixels.clip(0, 255).astype(np.uint8), quality=90)


def make_folders(root, classes=3, per_class=8, size=32, val_per_class=2):
    """Writes root/train/CLASS/N.jpg and, unless `val_per_class` is 0, root/val. Returns root."""
    for seed, (split, count) in enumerate([("train", per_class), ("val", val_per_class)]):
        for name, _, number, data in _examples(classes, count, size, seed):
            path = Path(root, split, name, f"{number:04d}.jpg")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
    return Path(root)


def example(data, label, name=None, box=None):
    """A serialised ImageNet-style Example. `box` is (ymin, xmin, ymax, xmax)."""
    import tensorflow as tf

    record = tf.train.Example()
    features = record.features.feature
    features["image/encoded"].bytes_list.value.append(data)
    features["image/class/label"].int64_list.value.append(label)
    if name is not None:
        features["image/class/text"].bytes_list.value.append(name.encode())
    for edge, value in zip(("ymin", "xmin", "ymax", "xmax"), box or (), strict=False):
        features[f"image/object/bbox/{edge}"].float_list.value.append(value)
    return record.SerializeToString()


def write_records(path, records):
    import tensorflow as tf

    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(path)) as writer:
        for record in records:
            writer.write(record)
    return Path(path)


def make_tfrecords(
    root, classes=3, per_class=8, size=32, val_per_class=2, *, shards=2, first_label=1, named=True
):
    """Writes the images of `make_folders` as root/train-* and root/validation-*. Returns root."""
    for seed, (split, count) in enumerate([("train", per_class), ("validation", val_per_class)]):
        records = [
            example(data, label + first_label, name if named else None)
            for name, label, _, data in _examples(classes, count, size, seed)
        ]
        for shard in range(shards if records else 0):
            path = Path(root, f"{split}-{shard:05d}-of-{shards:05d}")
            write_records(path, records[shard::shards])
    return Path(root)
