"""Unlabelled images, from a file or a folder, for a model to classify."""

import os
from collections.abc import Iterator
from typing import NamedTuple

import keras
import numpy as np

from kerasperf.backend.interface.tensors import Tensor
from kerasperf.data.delivery import deliver
from kerasperf.data.images import files, loader, pixels, plans
from kerasperf.data.images.broken import BrokenImage
from kerasperf.data.images.transform import DTYPES, ImageTransform
from kerasperf.data.images.views import View
from kerasperf.runtime.errors import InputError, StorageError, check_choice, check_count
from kerasperf.runtime.storage.paths import PathLike, checked, exists, is_dir


class Inputs(NamedTuple):
    """A batch to predict, with a row of `images` and an item of `errors` for each path.

    An error is None, or says why that file cannot be read; its row then means nothing.
    """

    paths: list[str]
    images: Tensor  # the backend's own
    errors: list[str | None]


def images_to_predict(
    path: PathLike, transform: ImageTransform, batch_size: int, dtype: str = "float32"
) -> Iterator[Inputs]:
    """The evaluation view of a file, or of every image below a folder, in sorted order.

    Raises:
        InputError: `path` does not exist, or is a folder without images.
    """
    check_count("batch_size", batch_size)
    check_choice("dtype", dtype, DTYPES)
    path = checked(path)
    if is_dir(path):
        found = files.find_images(path)
        if not found.paths:
            raise InputError(f"{path} holds no images.")
    elif exists(path):
        found = files.Found()
        found.add(path)
    else:
        raise InputError(f"{path} does not exist. Expected an image, or a folder of images.")
    return _batches(found, View(transform, training=False, dtype=dtype), batch_size)


def _batches(found: files.Found, view: View, batch_size: int) -> Iterator[Inputs]:
    paths, causes = found.paths, found.broken
    # A file known to be broken keeps its row, but is not opened: it may be huge, or a pipe.
    source = files.FileSource([os.devnull if path in causes else path for path in paths])
    failures: list[StorageError] = []

    def rescue(index: int, _: list[int]) -> tuple[np.ndarray | None, int]:
        try:
            return pixels.decode(source.read(index), view.least_image), index
        except BrokenImage as error:
            causes.setdefault(paths[index], str(error))
        except StorageError as error:
            failures.append(error)
        return None, loader.SKIPPED

    planned = plans.in_order(np.arange(len(paths)), batch_size)
    batches = loader.load(planned, batch_size, source, view, rescue)
    for step, images in enumerate(deliver(batches, lambda images, _: images)):
        if failures:
            raise failures[0]
        own = paths[step * batch_size : (step + 1) * batch_size]
        yield Inputs(
            own, keras.ops.convert_to_tensor(images.numpy()), [causes.get(path) for path in own]
        )
