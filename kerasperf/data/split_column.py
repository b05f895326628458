"""Reads the column in which a table names each row's split."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TypeVar

from kerasperf.data import splits
from kerasperf.data.tables import plain_name
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice

_NAMES = ("split", "set", "subset", "dataset", "partition", "usage", "isvalid")
_IS_VALID = {"true": "val", "1": "val", "false": splits.TRAIN, "0": splits.TRAIN}  # fastai's
_CURE = "Write one of those, or give the column another name."

_Row = TypeVar("_Row")


def find(names: Sequence[str], taken: Collection[int] = ()) -> int | None:
    """Its place among `names`. The places that are `taken` hold the data."""
    plain = ["" if place in taken else plain_name(name) for place, name in enumerate(names)]
    return next((plain.index(name) for name in _NAMES if name in plain), None)


class SplitColumn:
    """The splits that the rows of one table name. Either all of them name one, or none does.

    Attributes:
        present: Those met so far.
    """

    def __init__(self) -> None:
        self.present: set[str] = set()
        self._first: dict[bool, str] = {}  # row that names its split, and row that does not

    def read(self, column: str | None, value: object, where: str) -> str | None:
        """A column that is named `dataset` or `set` may tell where a row came from instead."""
        split = None
        if column is not None:
            column, text = plain_name(column), "" if value is None else str(value).strip()
            split = _IS_VALID.get(text.lower()) if column == "isvalid" else splits.split_of(text)
            if split is None and column in ("split", "partition", "isvalid"):
                raise InputError(
                    f"{where}: the split {text!r:.60} is none of train, val, dev, eval and test. "
                    + _CURE
                )
        self._first.setdefault(bool(split), where)
        if len(self._first) == 2:
            other = self._first[True].removeprefix(self._first[False].rpartition(", ")[0] + ", ")
            raise InputError(
                f"{self._first[False]}: its split is none of train, val, dev, eval and test, as "
                f"that of {other} is. {_CURE}"
            )
        if split:
            self.present.add(split)
        return split

    def select(
        self, rows: Iterable[tuple[str | None, _Row]], held_out: bool, table: str
    ) -> Iterator[_Row]:
        """Of `rows`, each with the split that was `read`, those to train on or else to score."""
        kept: list[_Row] = []  # a later row may be of a split that is scored in preference
        best = splits.TRAIN
        for split, row in rows:
            if held_out and split:
                if (better := splits.chosen(self.present, True) or best) != best:
                    best, kept = better, []
                if split == best:
                    kept.append(row)
            elif split in (None, splits.TRAIN):
                yield row
        yield from kept
        if self.present and best not in self.present:
            raise InputError(
                f"{table}: its column of splits has no train rows, only "
                f"{', '.join(sorted(self.present))}. To train on those, rename the column."
            )
        if held_out and self.present == {splits.TRAIN}:
            notice(f"{table} has only train rows, so all of them are scored.")
        self.mention(best, table)

    def mention(self, split: str, table: str) -> None:
        if others := ", ".join(sorted(self.present - {split})):
            use = "training" if split == splits.TRAIN else "scoring"
            notice(f"{table}: for {use}, the {split} rows are read, and not those of {others}.")
