"""Tells from a name which split of a data set a file or a folder holds."""

import re
from collections.abc import Collection

TRAIN = "train"
HELD_OUT = ("val", "dev", "eval", "test")  # in the order in which one is chosen to score on

_SPLIT_OF = {
    **dict.fromkeys(("train", "training", "trainset"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "valset"), "val"),
    **dict.fromkeys(("dev", "development", "devset"), "dev"),
    **dict.fromkeys(("eval", "evaluation"), "eval"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
}
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def words_of(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def split_of(name: str) -> str | None:
    """The split that a word of `name` stands for, as in `seg_train` or `cifar-test-0001.tar`."""
    found = [_SPLIT_OF.get(word) for word in words_of(name)]
    return next(filter(None, [*found[:1], *reversed(found)]), None)


def is_split(name: str) -> bool:
    """Whether `name` is nothing but a split's."""
    return name.lower() in _SPLIT_OF


def chosen(present: Collection[str | None], held_out: bool) -> str | None:
    """The split to train on or to score on, of those that are `present`."""
    return next((split for split in (HELD_OUT if held_out else [TRAIN]) if split in present), None)
