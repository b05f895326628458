"""Checks that the files of a split are one whole set, in which each example comes once."""

import collections
import hashlib
import itertools
import os
import re
from collections.abc import Iterable, Sequence

from kerasperf.runtime.errors import InputError
from kerasperf.runtime.notices import notice
from kerasperf.runtime.storage.paths import open_bytes, status

# What people, editors, file managers and browsers add to the name of a copy.
_COPY = re.compile(
    r"(?i)^copy of |\.~\d+~$|~+$| ?\(\d+\)"
    r"|[-_. ]+\(?(bak|backup|old|orig|copy|save)( ?\d+)?\)?(?=\.|$| ?\()"
)
_COUNTED = re.compile(r"(.*?)(\d+)[-_]of[-_](\d+)")
_NUMBERED = re.compile(r"(.*?)(\d{1,9})(\D*(?:bz2)?)")
_COMPARED_FIRST = 2**16


def original_name(name: str) -> str:
    """A file's or folder's name without what marks it as a copy."""
    return _COPY.sub("", name)


def whole_set(paths: Sequence[str]) -> list[str]:
    """`paths`, in their order, less those that are copies of others, which a notice names.

    Raises:
        InputError: A shard is missing, or files belong to different sets.
    """
    by_name = {os.path.basename(path): path for path in paths}
    copies = {
        path: by_name[original]
        for name, path in by_name.items()
        if (original := original_name(name)) != name and original in by_name
    }
    copies |= _same_content([path for path in paths if path not in copies])
    for copy, original in copies.items():
        notice(f"{copy} is taken for a copy of {os.path.basename(original)}, and is not read.")
    kept = [path for path in paths if path not in copies]
    _check_counted([path for path in kept if _counted(path)])
    _check_numbered([path for path in paths if not _counted(path)])
    return kept


def mention_if_part(path: str) -> None:
    """For a single file that a user has named."""
    if (found := _counted(path)) and int(found[3]) > 1:
        notice(f"{path} is one shard of {int(found[3])}. To read them all, give their folder.")


def _counted(path: str) -> re.Match[str] | None:
    return _COUNTED.match(os.path.basename(path))


def _same_content(paths: Sequence[str]) -> dict[str, str]:
    """The files that repeat another, each with that one."""
    groups = [sorted(paths, key=lambda path: (not _counted(path), len(path)))]
    try:
        for key in (_size, lambda path: _digest(path, _COMPARED_FIRST), _digest):
            alike = collections.defaultdict(list)
            for number, group in enumerate(groups):
                for path in group if group[1:] else ():
                    alike[number, key(path)].append(path)
            groups = list(alike.values())
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from None
    pairs = ((path, first) for first, *others in groups for path in others)
    return {path: first for path, first in pairs if _size(path) and not _are_peers(path, first)}


def _are_peers(path: str, other: str) -> bool:
    """Whether both have a place of their own in one set."""
    one, two = _counted(path), _counted(other)
    return bool(one and two and one[1] == two[1] and one[2] != two[2])


def _size(path: str) -> int:
    return status(path).st_size


def _digest(path: str, first: int = 0) -> bytes:
    with open_bytes(path, buffering=first or 2**23) as file:
        found = hashlib.sha256(file.read(first)) if first else hashlib.file_digest(file, "sha256")
    return found.digest()


def _check_counted(paths: Sequence[str]) -> None:
    """Names such as train-00001-of-00003."""
    sets: dict[str, dict[int, str]] = collections.defaultdict(dict)
    counts: dict[str, int] = {}
    for path in paths:
        stem, number, count = _counted(path).groups()  # type: ignore[union-attr]
        shards = sets[stem]
        if counts.setdefault(stem, int(count)) != int(count):
            raise _clash(next(iter(shards.values())), path, "belong to sets of different sizes")
        if shards.setdefault(int(number), path) != path:
            raise _clash(shards[int(number)], path, "have the same number and other content")
    for stem, shards in sets.items():
        count = counts[stem]
        first = int(count in shards and 0 not in shards)
        if missing := count - sum(first <= number < first + count for number in shards):
            example = next(iter(shards.values()))
            span = _counted(example).span(2)  # type: ignore[union-attr]
            raise _missing(example, span, itertools.count(first), shards, f"{missing} of {count}")


def _check_numbered(paths: Sequence[str]) -> None:
    """Names such as train-000001.tar, which cannot show that the last ones are missing."""
    sets: dict[tuple[str, str], dict[int, str]] = collections.defaultdict(dict)
    for path in paths:
        if found := _NUMBERED.fullmatch(os.path.basename(path)):
            sets[found[1], found[3]][int(found[2])] = path
    for shards in sets.values():
        first, example = min(shards), shards[min(shards)]
        found = _NUMBERED.fullmatch(os.path.basename(example))
        is_a_series = found and (first <= 1 or found[2].startswith("0"))  # and not years, say
        if found and is_a_series and (missing := max(shards) + 1 - first - len(shards)):
            raise _missing(example, found.span(2), itertools.count(first), shards, str(missing))
        if found and first and found[2].startswith("0"):
            notice(f"the shards begin at {example}. If they count from 0, the first is missing.")


def _missing(
    example: str, digits: tuple[int, int], wanted: Iterable[int], there: dict[int, str], count: str
) -> InputError:
    folder, name = os.path.split(example)
    start, end = digits
    number = next(number for number in wanted if number not in there)
    return InputError(
        f"{folder or '.'}: {count} shards are missing, the first being "
        f"{name[:start]}{number:0{end - start}}{name[end:]}. Fetch them. To use a part of the data "
        "on purpose, number its files from 0, with no gap and no -of-."
    )


def _clash(first: str, second: str, problem: str) -> InputError:
    return InputError(f"{first} and {second} {problem}. Move the one that is not meant elsewhere.")
