"""Reads a split that is stored as TFRecords, ImageNet's or TFDS's, any record at a time."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kerasperf.data.images import files, labels, record_file
from kerasperf.data.images.broken import BrokenImage
from kerasperf.data.images.folders import class_name
from kerasperf.data.images.labels import NAME_THE_COLUMNS, Unlabelled
from kerasperf.data.images.record_file import IMAGENET, Keys
from kerasperf.data.images.record_index import load_index
from kerasperf.data.images.record_labels import NAME_KEYS, StoredLabels
from kerasperf.data.images.remote import Fetcher
from kerasperf.data.images.split import ImageSplit
from kerasperf.data.tables import Hints
from kerasperf.data.tf_data import tf
from kerasperf.data.tolerance import MAX_BROKEN_SHARE
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.copies import cached_all
from kerasperf.runtime.storage.paths import is_file, is_url, status
from kerasperf.runtime.text_files import open_text

_BOX_KEYS = [f"image/object/bbox/{edge}" for edge in ("ymin", "xmin", "ymax", "xmax")]
_BOXES = {key: tf.io.RaggedFeature(tf.float32) for key in _BOX_KEYS}
# A record holds the image itself, and often its file's name beside it.
_FEATURE_NAMES = (
    ("imageencoded", "image", "img", "imageraw", "imagebytes", "imagedata", "images", "file"),
    labels.LABEL_NAMES,
)


def _record_at(path: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
    # Only the raw op can start at an offset. With no buffer, it reads this record alone.
    records = tf.raw_ops.TFRecordDatasetV2(
        filenames=path, compression_type="", buffer_size=0, byte_offsets=offset
    )
    records = tf.data.experimental.from_variant(records, tf.TensorSpec([], tf.string))
    return records.take(1).get_single_element()


def _find_keys(paths: Sequence[str], hints: Hints) -> Keys:
    """By the first record that is sound."""
    for path in paths:
        with contextlib.suppress(BrokenImage):
            names = sorted(record_file.read_features(path, 0))
            places = hints.require(names, path) if hints.columns else None
            if places:
                return Keys(*(names[place] for place in places))
            image, label = (labels.place_of(names, known) for known in _FEATURE_NAMES)
            return IMAGENET if image is None or label is None else Keys(names[image], names[label])
    return IMAGENET


def _published_names(folder: str, keys: Keys) -> list[str]:
    """The class names that TFDS keeps beside its shards."""
    path = os.path.join(folder, f"{keys.label.replace('/', '-')}.labels.txt")
    if not is_file(path):
        return []
    with open_text(path) as text:
        return [name for name in map(labels.label_text, text.lines()) if name]


class RecordSource:
    """A `Source` with one record an image.

    A file in a store is read from a copy on the local disk. If there is no room for all of them,
    each record is fetched as it is needed.

    Attributes:
        labels: The labels that its sound records hold.
    """

    format = "tfrecords"

    def __init__(self, where: str, paths: Sequence[str], hints: Hints) -> None:
        self.where = where
        self._paths = paths
        self._copies = cached_all(paths)
        self._keys = _find_keys(self._copies, hints)
        rows = load_index(paths, self._copies, self._keys)
        self._files, self._offsets, self._stored = rows.T.copy()
        self._sizes = np.array([status(path).st_size for path in paths])
        self._fetcher = None
        if any(map(is_url, self._copies)):
            self._fetcher = Fetcher(self._range_of, record_file.example_in)
        self._path_table = files.path_table(self._copies)
        with tf.device("CPU"):
            self._places = tf.constant(self._files), tf.constant(self._offsets)
        self._broken: dict[int, str] = {}
        for index in np.flatnonzero(self._stored == record_file.NO_LABEL).tolist():
            self._check(index)
            self._broken.setdefault(index, "it could not be read when it was indexed")
        self.labels = StoredLabels(where, self._confirm_labels())
        self._check_files()
        if names := _published_names(os.path.dirname(paths[0]), self._keys):
            named = {label: {NAME_KEYS[-1]: name} for label, name in enumerate(names)}
            self.labels = StoredLabels(where, {**self.labels.names, **named})

    def __len__(self) -> int:
        return len(self._offsets)

    def names(self) -> list[str]:
        """All that its classes are called, by name or by number."""
        stored = self.labels.names
        return [name for label in stored for name in (str(label), *stored[label].values())]

    def name(self, index: int) -> str:
        file = self._files[index]
        number = index - np.searchsorted(self._files, file) + 1
        return f"{self._paths[file]}, record {number} (byte {self._offsets[index]})"

    def read(self, index: int) -> bytes:
        if self._fetcher:
            self._fetcher.raise_if_failed()
        return record_file.image_and_label(self._features(index), self._keys)[0]

    def sizes(self) -> list[int]:
        return self._offsets.tolist()

    def locate(self, indices: tf.Tensor) -> Any:
        if self._fetcher:
            return self._fetcher.batch(indices)
        numbers, offsets = (tf.gather(column, indices) for column in self._places)
        return tf.gather(self._path_table, numbers), offsets

    def fetch(self, location: Any) -> tuple[tf.Tensor, tf.Tensor]:
        serialized = location if self._fetcher else _record_at(*location)
        image = {self._keys.image: tf.io.FixedLenFeature([], tf.string)}
        example = tf.io.parse_single_example(serialized, {**image, **_BOXES})
        boxes = tf.stack([example[key] for key in _BOX_KEYS], axis=1)
        return example[self._keys.image], tf.clip_by_value(boxes[None], 0.0, 1.0)

    def split(self, label_of: Mapping[int, int], classes: int) -> ImageSplit:
        """Labels the images by `label_of`, which maps the labels as they are stored."""
        stored, inverse = np.unique(self._stored, return_inverse=True)
        numbers = np.array([label_of.get(label, 0) for label in stored.tolist()])[inverse]
        return ImageSplit(self.where, self, numbers, classes, self._broken)

    def _range_of(self, index: int) -> tuple[str, int, int]:
        file = self._files[index]
        is_last = index + 1 == len(self) or self._files[index + 1] != file
        end = self._sizes[file] if is_last else self._offsets[index + 1]
        return self._copies[file], int(self._offsets[index]), int(end)

    def _features(self, index: int) -> Any:
        return record_file.read_features(self._copies[self._files[index]], self._offsets[index])

    def _check(self, index: int) -> Any:
        """The features of a sound record; None, and a note of the cause, for a broken one."""
        try:
            features = self._features(index)
            record_file.image_and_label(features, self._keys)
        except BrokenImage as error:
            self._broken[index] = str(error)
            return None
        return features

    def _confirm_labels(self) -> dict[int, dict[str, str]]:
        """Reads one whole record a label, for its names, and so that no flipped bit is a class."""
        order = np.argsort(self._stored, kind="stable")
        stored, starts = np.unique(self._stored[order], return_index=True)
        confirmed = {}
        for label, indices in zip(stored.tolist(), np.split(order, starts)[1:], strict=True):
            if label == record_file.NO_LABEL:
                continue
            features = next(filter(None, map(self._check, indices)), None)
            if features is not None:
                texts = {key: features[key].bytes_list.value for key in NAME_KEYS}
                confirmed[label] = {key: class_name(t[0]) for key, t in texts.items() if t}
        return confirmed

    def _check_files(self) -> None:
        """Accounts for damage by its bytes too, since one stretch may have held many records."""
        sizes = self._sizes
        for file in np.flatnonzero(sizes == 0).tolist():
            notice(f"{self._paths[file]} is empty.")
        if not len(self):
            raise InputError(f"{self.where} hold no records.")
        if not self._broken:
            return
        is_last = np.diff(self._files, append=-1) != 0
        spans = np.where(is_last, sizes[self._files], np.roll(self._offsets, -1)) - self._offsets
        worst = max(self._broken, key=lambda index: spans[index])
        example = f"{self.name(worst)}: {self._broken[worst]}."
        if not self.labels.names:
            cure = f" {NAME_THE_COLUMNS}" if ", only: " in example else ""
            raise Unlabelled(
                f"{self.where} hold no record of an image and its label. {example}{cure}"
            )
        lost = spans[list(self._broken)].sum()
        two_records = 2 * np.delete(spans, list(self._broken)).max()
        if lost > max(MAX_BROKEN_SHARE * sizes.sum(), two_records):
            raise InputError(
                f"{self.where}: {lost / sizes.sum():.0%} of the bytes cannot be read, and the "
                f"limit is {MAX_BROKEN_SHARE:.0%}. {example}"
            )
