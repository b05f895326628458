"""Which way of writing an image pipeline is fastest, alone and beside a training step?

    python experiments/make_tfrecords.py --data_dir=FOLDERS --output_dir=RECORDS
    python experiments/input_pipelines.py --data_dir=RECORDS --plot=pipelines.png

Each reads JPEGs from TFRecords, crops at random, resizes, flips and normalises. The model is a
few convolutions that cost about as much as decoding, so that the two compete for the cores.
kerasperf's own pipeline also checks each image, and decodes a large crop at a reduced size.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import presenting
import turns
from absl import app, flags

import kerasperf as kp

DATA_DIR = flags.DEFINE_string("data_dir", None, "Holds train-* TFRecords.", required=True)
SIZE = flags.DEFINE_integer("image_size", 224, "The side of the output.", lower_bound=32)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 32, "Images in a batch.", lower_bound=1)
STEPS = flags.DEFINE_integer("steps", 10, "Timed batches in a turn.", lower_bound=1)
ROUNDS = flags.DEFINE_integer("rounds", 3, "Turns of each.", lower_bound=1)

# Whether to fuse map and batch, to parse a batch at once, and to use a private pool.
VARIANTS = {
    "map, then batch": (False, False, False),
    "fused": (True, False, False),
    "fused, batched parsing": (True, True, False),
    "fused, private pool": (True, False, True),
}


def pipeline(files: list[str], threads: int, fused: bool, batched: bool, private: bool) -> Any:
    import tensorflow as tf

    transform = kp.data.images.ImageTransform()
    features = {
        "image/encoded": tf.io.FixedLenFeature([], tf.string),
        "image/class/label": tf.io.FixedLenFeature([], tf.int64),
    }

    def prepare(example: Any) -> tuple[Any, Any]:
        example = example if batched else tf.io.parse_single_example(example, features)
        jpeg = example["image/encoded"]
        start, size, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(jpeg), tf.zeros([1, 0, 4]), use_image_if_no_bounding_boxes=True
        )
        image = tf.io.decode_and_crop_jpeg(jpeg, tf.concat([start[:2], size[:2]], 0), channels=3)
        image = tf.image.random_flip_left_right(tf.image.resize(image, [SIZE.value] * 2))
        label = tf.cast(example["image/class/label"], tf.int32)
        return (image - transform.mean) / transform.std, label

    data = tf.data.TFRecordDataset(files).repeat().shuffle(256)
    if batched:
        parse = functools.partial(tf.io.parse_example, features=features)
        data = data.batch(BATCH_SIZE.value).map(parse).unbatch()
    data = data.map(prepare, threads).batch(BATCH_SIZE.value, drop_remainder=True).prefetch(2)
    options = tf.data.Options()
    options.experimental_optimization.map_and_batch_fusion = fused
    if private:
        options.threading.private_threadpool_size = threads
        options.threading.max_intra_op_parallelism = 1
    return data.with_options(options)


def light_model() -> Any:
    import keras

    convolutions = [kp.layers.Conv2D(width, 3, 2, activation="relu") for width in (8, 16, 32)]
    head = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(1001)]
    model = keras.Sequential([keras.Input((SIZE.value, SIZE.value, 3)), *convolutions, *head])
    kp.compile(model, "sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def main(_: Sequence[str]) -> None:
    files = sorted(str(path) for path in Path(DATA_DIR.value).glob("train-*"))
    if not files:
        raise app.UsageError(f"{DATA_DIR.value} has no train-* files. See make_tfrecords.py.")
    threads = kp.init("float32").threads.data
    data = {name: pipeline(files, threads, *variant) for name, variant in VARIANTS.items()}
    split = kp.data.images.open_images(DATA_DIR.value).train
    assert split is not None
    transform = kp.data.images.ImageTransform(size=SIZE.value)
    data["kerasperf"] = split.for_training(transform, BATCH_SIZE.value, seed=0).dataset
    model, lead_in, rows = light_model(), turns.buffered_batches(threads), []
    uses = {
        "alone": {name: iter(dataset).get_next for name, dataset in data.items()},
        "training": {name: turns.training_step(model, dataset) for name, dataset in data.items()},
    }
    for use, work in uses.items():
        seconds = turns.seconds_in_turns(work, ROUNDS.value, STEPS.value, lead_in)
        for name, found in seconds.items():
            rate = turns.rate_cells("images/s", BATCH_SIZE.value, found)
            speed = turns.speed_ratio(found, seconds["map, then batch"])
            rows.append({"use": use, "pipeline": name, **rate, "speed": speed})
    title = f"{SIZE.value} px, batch {BATCH_SIZE.value}, {threads} data threads"
    presenting.table(title, rows, {"speed": ".2f"})
    presenting.plot(title, rows, "pipeline", "images/s", series="use")


if __name__ == "__main__":
    app.run(main)
