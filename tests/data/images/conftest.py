import numpy as np
import pytest
from PIL import Image


@pytest.fixture(scope="session")
def picture():
    """Makes a smooth picture that no flip or turn maps onto itself."""

    def make(height, width, seed=0):
        coarse = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
        return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)

    return make


@pytest.fixture(scope="session")
def raw():
    """Makes a transform that leaves pixel values as they are."""
    from kerasperf.data.images import ImageTransform

    def make(size=8, augmentation="none", **options):
        options = {"eval_crop_fraction": 1.0, "mean": (0, 0, 0), "std": (1, 1, 1), **options}
        return ImageTransform(size, augmentation, **options)

    return make


@pytest.fixture(scope="session")
def write():
    """Writes a file, and the folders above it."""

    def make(path, data):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        return path

    return make
