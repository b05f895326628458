"""Finds the image and its label among named columns, and turns labels into classes."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence

from kerasperf.data.tables import Hints, plain_name
from kerasperf.runtime.errors import InputError, suggestion

# Each column's names, the preferred first.
IMAGE_NAMES = (
    *("imageencoded", "filepath", "filepaths", "imagepath", "imgpath", "path", "filename"),
    *("filenames", "fname", "imagefile", "imagefilename", "imagename", "imgname", "image"),
    *("images", "img", "file", "imageid", "imgid", "id", "idcode"),
)
LABEL_NAMES = (
    *("imageclasslabel", "label", "labels", "classname", "labelname", "class", "category"),
    *("target", "classid", "labelid", "categoryid"),
)
NAME_THE_COLUMNS = "Name the image's column and the label's with --columns=IMAGE,LABEL."

# Whole numbers as pandas and spreadsheets may write them.
_WHOLE = re.compile(r"-?\d{1,15}\.0+|\d(\.\d+)?[eE]\+0\d")


class Unlabelled(InputError):
    """A folder or file holds no labelled images, as the test split of a contest does not."""


def find_columns(names: Sequence[str], hints: Hints) -> list[int] | None:
    """The places of the image and the label, if `names` show both."""
    if hints.columns:
        return hints.places(names)
    places = [place_of(names, known) for known in (IMAGE_NAMES, LABEL_NAMES)]
    return None if None in places else [place for place in places if place is not None]


def place_of(names: Sequence[str], known: Sequence[str]) -> int | None:
    plain = list(map(plain_name, names))
    return next((plain.index(name) for name in known if name in plain), None)


def label_text(value: object) -> str:
    """A label as a class's name. It is empty if there is none."""
    text = "" if value is None else unicodedata.normalize("NFC", str(value).strip())
    if text.isdecimal():
        return unicodedata.normalize("NFKC", text)
    is_whole = _WHOLE.fullmatch(text) and float(text).is_integer()
    return str(int(float(text))) if is_whole else text


def in_order(labels: Iterable[str]) -> list[str]:
    """The classes, sorted as class folders are, unless all are numbers."""
    names = sorted(set(labels))
    return sorted(names, key=float) if all(map(str.isdecimal, names)) else names


def check_known(
    labels: Collection[str], class_names: Sequence[str], where: str, owner: str
) -> None:
    """Refuses a label that is not among `class_names`, which are those of `owner`."""
    for label in sorted(set(labels) - set(class_names))[:1]:
        raise InputError(
            f"{where} has the label {label!r:.80}, which is not among the {len(class_names)} "
            f"classes of {owner}.{suggestion(label, class_names)}"
        )
