"""How fast is our image pipeline alone, beside `keras.utils.image_dataset_from_directory`?

    python experiments/image_loaders.py --data_dir=FOLDERS --plot=loaders.png

Both give normalised, randomly flipped crops of random area and aspect. Keras's loader resizes
every image first, so the crop is taken from that, for a batch at once. The last row is Keras's
loader with no random crop, which is less work than ours does.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import presenting
import turns
from absl import app, flags

import kerasperf as kp

DATA_DIR = flags.DEFINE_string("data_dir", None, "Holds train/CLASS/ folders.", required=True)
SIZE = flags.DEFINE_integer("image_size", 224, "The side of the output.", lower_bound=32)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 32, "Images in a batch.", lower_bound=1)
STEPS = flags.DEFINE_integer("steps", 30, "Timed batches in a turn.", lower_bound=1)
ROUNDS = flags.DEFINE_integer("rounds", 5, "Turns of each.", lower_bound=1)


def stock(transform: Any, threads: int, crops: bool) -> Any:
    import keras
    import tensorflow as tf

    size, batch = transform.size, BATCH_SIZE.value
    # As whole images: broadcasting over three channels is slow.
    mean, scale = (tf.ones((size, size, 1)) * v for v in (transform.mean, transform.std))

    def prepare(images: Any, labels: Any) -> tuple[Any, Any]:
        count = tf.shape(images)[0]
        if crops:
            area, aspect = (
                tf.random.uniform([count, 1], 0.05),
                tf.random.uniform([count, 1], 0.75, 1.33),
            )
            sides = tf.minimum(tf.sqrt(area * tf.concat([1 / aspect, aspect], 1)), 1)
            corners = tf.random.uniform([count, 2]) * (1 - sides)
            boxes = tf.concat([corners, corners + sides], 1)
            mirrored = tf.gather(boxes, [0, 3, 2, 1], axis=1)
            boxes = tf.where(tf.random.uniform([count, 1]) < 0.5, boxes, mirrored)
            images = tf.image.crop_and_resize(images, boxes, tf.range(count), [size, size])
        else:
            images = tf.image.random_flip_left_right(images)
        return (images - mean) / scale, labels

    side = round(size / transform.eval_crop_fraction) if crops else size
    data = keras.utils.image_dataset_from_directory(
        Path(DATA_DIR.value, "train"), batch_size=None, image_size=(side, side), verbose=False
    )
    options = tf.data.Options()
    options.threading.private_threadpool_size = threads  # as ours has
    data = data.repeat().batch(batch).map(prepare, tf.data.AUTOTUNE).prefetch(2)
    return data.with_options(options)


def main(_: Sequence[str]) -> None:
    threads = kp.init("float32").threads.data
    transform = kp.data.images.ImageTransform(size=SIZE.value)
    split = kp.data.images.open_images(DATA_DIR.value).train
    assert split is not None
    data = {
        "kerasperf": split.for_training(transform, BATCH_SIZE.value, seed=0).dataset,
        "Keras": stock(transform, threads, crops=True),
        "Keras, no crop": stock(transform, threads, crops=False),
    }
    work = {name: iter(dataset).get_next for name, dataset in data.items()}
    lead_in = 2 * turns.buffered_batches(threads)  # Keras's shuffle holds images too
    seconds = turns.seconds_in_turns(work, ROUNDS.value, STEPS.value, lead_in)
    rows = [
        {
            "loader": name,
            **turns.rate_cells("images/s", BATCH_SIZE.value, found),
            "ours is": turns.speed_ratio(seconds["kerasperf"], found),
        }
        for name, found in seconds.items()
    ]
    title = f"{SIZE.value} px, batch {BATCH_SIZE.value}, {threads} data threads"
    presenting.table(title, rows, {"ours is": ".2f"})
    presenting.plot(title, rows, "loader", "images/s")


if __name__ == "__main__":
    app.run(main)
