import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest

from kerasperf import InputError
from kerasperf.data.images import ImageTransform, synthetic_images


def test_survives_json():
    transform = ImageTransform(32, "pad_crop", 1, (1, 2, 3), [4, 5, 6], "channels_first")
    assert ImageTransform(**json.loads(json.dumps(dataclasses.asdict(transform)))) == transform


def test_imports_without_tensorflow():
    code = (
        "import sys; from kerasperf.data.images import ImageTransform; "
        "sys.exit('tensorflow' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("size", 0),
        ("augmentation", "crop"),
        ("eval_crop_fraction", 1.5),
        ("mean", (1, 2)),
        ("std", (1, 0, 1)),
        ("data_format", "NCHW"),
    ],
)
def test_names_a_bad_argument(argument, value):
    with pytest.raises(InputError, match=f"`{argument}`"):
        ImageTransform(**{argument: value})


def test_synthetic_images_repeat_one_batch():
    transform = ImageTransform(16, data_format="channels_first")
    (images, labels), (again, _) = synthetic_images(transform, 64, 3, "float16").take(2)
    assert (images.shape, images.dtype, labels.dtype) == ((64, 3, 16, 16), "float16", "int32")
    assert np.std(np.float32(images)) == pytest.approx(1, abs=0.05)
    assert set(labels.numpy()) == {0, 1, 2}
    np.testing.assert_array_equal(images, again)
    _, soft = next(iter(synthetic_images(transform, 64, 3, "float16", soft_labels=True)))
    np.testing.assert_array_equal(soft, np.eye(3)[labels])
