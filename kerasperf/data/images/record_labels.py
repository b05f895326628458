"""Turns the labels stored in TFRecords, which count from 0 or from 1, into classes."""

import dataclasses
from collections.abc import Mapping, Sequence

from kerasperf.runtime.errors import InputError, suggestion
from kerasperf.runtime.notices import notice

NAME_KEYS = ("image/class/synset", "image/class/text")  # ImageNet's texts are not all distinct
MAX_LABEL = 1_000_000


@dataclasses.dataclass(frozen=True)
class StoredLabels:
    """The labels in one split's records.

    Attributes:
        where: The split's files.
        names: For each label, what one of its records holds under `NAME_KEYS`.
    """

    where: str
    names: Mapping[int, Mapping[str, str]]

    def __str__(self) -> str:
        return f"{self.where} have labels from {min(self.names)} to {max(self.names)}"


def find_classes(splits: Sequence[StoredLabels]) -> tuple[list[str], dict[int, int]]:
    """The class names, and the class of each stored label. The training split comes first."""
    first, *others = splits
    for split in splits:
        if max(split.names) > MAX_LABEL:
            raise InputError(f"{split}, and the limit is {MAX_LABEL:,}.")
    for other in others:
        _check_agreement(first, other)
    merged = _merged(splits)
    stored = range(_first_label(merged), max(merged) + 1)
    if unseen := [label for label in stored if label not in first.names]:
        notice(
            f"{first}, taken as {len(stored):,} classes counted from {stored[0]}. No image there "
            f"has {len(unseen):,} of them, such as label {unseen[0]}."
        )
    names = _names(merged)
    class_names = [names.get(label, str(label)) for label in stored]
    return class_names, {label: label - stored[0] for label in merged}


def match_classes(splits: Sequence[StoredLabels], class_names: Sequence[str]) -> dict[int, int]:
    """The place of each stored label in `class_names`: by name, or by number if either has none."""
    merged = _merged(splits)
    names = _names(merged)
    place = {name: index for index, name in enumerate(class_names)}
    if names and not all(name.isdecimal() for name in class_names) or _all_in(names, place):
        for label, name in names.items():
            if name not in place:
                where = next(split.where for split in splits if label in split.names)
                raise InputError(
                    f"{where} have the class {name!r} (label {label}), which is not among the "
                    f"{len(class_names)} classes of the model.{suggestion(name, class_names)}"
                )
        return {label: place[name] for label, name in names.items()}
    # Unnamed classes were named by their stored labels, which tells where those began.
    counted_from = [n for n in (0, 1) if list(class_names) == _numerals(n, len(class_names))]
    first = counted_from[0] if counted_from else _first_label(merged)
    for split in splits:
        if min(split.names) < first or max(split.names) >= first + len(class_names):
            raise InputError(
                f"{split}, but the model's {len(class_names)} classes go from {first} to "
                f"{first + len(class_names) - 1}."
            )
    return {label: label - first for label in merged}


def _all_in(names: Mapping[int, str], place: Mapping[str, int]) -> bool:
    return bool(names) and all(name in place for name in names.values())


def _numerals(first: int, count: int) -> list[str]:
    return [str(number) for number in range(first, first + count)]


def _merged(splits: Sequence[StoredLabels]) -> dict[int, Mapping[str, str]]:
    return {label: names for split in reversed(splits) for label, names in split.names.items()}


def _first_label(labels: Mapping[int, object]) -> int:
    return 0 if 0 in labels else 1


def _names(labels: Mapping[int, Mapping[str, str]]) -> dict[int, str]:
    """A distinct name for every label, or nothing."""
    for key in NAME_KEYS:
        names = {label: stored.get(key, "") for label, stored in labels.items()}
        if all(names.values()) and len(set(names.values())) == len(names):
            return names
    return {}


def _check_agreement(train: StoredLabels, val: StoredLabels) -> None:
    advice = "Both must number the same classes in the same way, from 0 or from 1."
    # Training files that lack some labels are a sample, and may lack the first or last one too.
    has_no_gap = len(train.names) == max(train.names) - min(train.names) + 1
    if has_no_gap and not val.names.keys() <= train.names.keys():
        raise InputError(f"{train}, but {val}. {advice}")
    label_of = {name: label for label, name in _names(train.names).items()}
    for label, name in _names(val.names).items():
        if label_of.get(name, label) != label:
            raise InputError(
                f"The class {name!r} has label {label_of[name]} in {train.where}, but {label} in "
                f"{val.where}. {advice}"
            )
