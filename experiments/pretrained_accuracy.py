"""Do published weights classify ImageNet photos in our ResNet, scored over all their classes?

    python experiments/pretrained_accuracy.py --data_dir=DIR --class_stride=20

DIR holds class folders. With a stride of N, they are every N-th of ImageNet's classes in synset
order, from the first.
"""

from collections.abc import Sequence

import numpy as np
from absl import app, flags
from rich.console import Console
from rich.table import Table

import kerasperf as kp

DATA_DIR = flags.DEFINE_string("data_dir", None, "train/ or val/ class folders.", required=True)
STRIDE = flags.DEFINE_integer(
    "class_stride", 1, "Classes from a folder to the next.", lower_bound=1
)
MODEL = flags.DEFINE_string("model", "resnet50", "The architecture.")
PRETRAINED = flags.DEFINE_string("pretrained", "microsoft/resnet-50", "A Hub name or a folder.")
PRECISIONS = flags.DEFINE_list("precisions", "float32,mixed_float16", "As for kp.init.")


def main(_: Sequence[str]) -> None:
    table = Table("precision", "images", "top-1", "top-5", title=PRETRAINED.value)
    for precision in PRECISIONS.value:
        kp.init(precision)
        model = kp.models.create(MODEL.value, pretrained=PRETRAINED.value)
        data = kp.data.images.open_images(DATA_DIR.value)
        split = data.val or data.train
        assert split is not None  # `open_images` refuses a folder with neither
        places: list[int] = []  # of the right class among the model's guesses
        for images, labels in split.for_evaluation(kp.data.images.ImageTransform(), 16).dataset:
            guesses = np.argsort(-model.predict_on_batch(images))
            places.extend(np.argmax(guesses == STRIDE.value * labels.numpy()[:, None], axis=1))
        shares = [f"{np.mean(np.array(places) < k):.1%}" for k in (1, 5)]
        table.add_row(precision, str(len(places)), *shares)
    Console().print(table)


if __name__ == "__main__":
    app.run(main)
