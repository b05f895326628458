import numpy as np
import pytest
import tensorflow as tf

from kerasperf.data.images import ImageTransform
from kerasperf.data.images.growth import growing, sides


def test_sides_are_multiples_of_four_that_the_model_can_take():
    assert sides(224, 1) == [112, 168, 224]
    assert sides(100, 75) == [75, 76, 100]
    assert sides(3, 1) == [3, 3, 3]


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
@pytest.mark.parametrize(
    ("first", "steps", "expected"),
    [(0, 6, [8, 8, 12, 12, 16, 16, 16]), (3, 6, [12, 16, 16]), (0, 1, [16]), (0, 2, [12, 16])],
)
def test_a_run_ends_on_whole_images_wherever_it_resumes(data_format, first, steps, expected):
    transform = ImageTransform(16, data_format=data_format)
    by_channel = np.broadcast_to(np.float16([1, 2, 3]), (2, 16, 16, 3))
    axes = (0, 3, 1, 2) if data_format == "channels_first" else (0, 1, 2, 3)
    batches = tf.data.Dataset.from_tensors((by_channel.transpose(axes), [4, 5])).repeat()
    found = growing(batches, transform, 1, first, steps).take(len(expected)).as_numpy_iterator()
    for (images, labels), side in zip(found, expected, strict=True):
        wanted = by_channel[:, :side, :side].transpose(axes)
        np.testing.assert_array_equal(images, wanted, strict=True)
        assert labels.tolist() == [4, 5]
