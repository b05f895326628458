"""PyTorch's `DataLoader`: all workers draw one order of indices, and each loads its own."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from kerasperf.distribute import job
from kerasperf.distribute.sharding import draws, generators, holdings
from kerasperf.distribute.sharding.fingerprints import agree, gather
from kerasperf.distribute.sharding.kinds import Origin, mark

_AT_ONCE = 256  # batches of indices that are drawn in one go
_SETTINGS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)


def compare(loader: Any, *, declared: bool) -> tuple[Any, bool]:
    is_divided = getattr(_inner_sampler(loader), "num_replicas", 1) > 1
    found = gather([is_divided, length(loader)])
    if not agree(found) or is_divided:
        return loader, False
    held = {"dataset": loader.dataset, "order": _order_of(loader), "collate": loader.collate_fn}

    def read() -> list[Any]:
        trial = _like(loader, num_workers=0, prefetch_factor=None, persistent_workers=False)
        return list(itertools.islice(trial, generators.PEEKED))

    return loader, holdings.is_same(held, read, declared=declared)


def part(loader: Any, rank: int, size: int) -> Any:
    if _is_a_stream(loader):
        return with_common_draws(loader, rank, size)
    order = _order_of(loader)
    return mark(_like(loader, _Share(order, order, rank, size, _AT_ONCE)), Origin.PART)


def with_common_draws(loader: Any, rank: int = 0, size: int = 1) -> Any:
    """Every process loads all of it alike, and keeps that share of the batches."""
    batches = _Stream(_Share(loader, loader.dataset, rank, size, 1))
    own = torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)
    return mark(own, Origin.PART)


def length(loader: Any) -> int | None:
    """The batches in a pass, where that is certain."""
    order = _order_of(loader)
    inner = getattr(order, "whole", order)
    sized = [inner, getattr(inner, "sampler", inner)]
    is_certain = not _is_a_stream(loader) and all(hasattr(one, "__len__") for one in sized)
    return len(order) if is_certain else None


def has_its_own_seed(loader: Any) -> bool:
    """Whether its order is divided in a way that owes nothing to the global generators."""
    return isinstance(_inner_sampler(loader), torch.utils.data.DistributedSampler)


class _Share:
    """Every `size`-th element of `whole`, which is run with the same draws on all workers."""

    def __init__(self, whole: Any, holder: Any, rank: int, size: int, at_once: int) -> None:
        self.whole, self._rank, self._size, self._at_once = whole, rank, size, at_once
        self._held = list(holdings.Holdings(holder).generators.values())
        self._seed, self._passes = draws.common_seed() if job.workers() > 1 else 0, 0

    def __len__(self) -> int:
        return len(range(self._rank, len(self.whole), self._size))

    def __iter__(self) -> Iterator[Any]:
        self._passes += 1
        if hasattr(sampler := getattr(self.whole, "sampler", None), "set_epoch"):
            sampler.set_epoch(self._passes)  # type: ignore[union-attr]
        draws.reseed(self._held, self._seed, self._passes)
        own = draws.Draws(draws.mixed(self._seed, self._passes))
        chunks = generators.drawing(_in_chunks(self.whole, self._at_once), own)
        return itertools.islice(itertools.chain.from_iterable(chunks), self._rank, None, self._size)


class _Stream(torch.utils.data.IterableDataset):
    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches)


def _in_chunks(elements: Iterable[Any], count: int) -> Iterator[list[Any]]:
    iterator = iter(elements)
    while chunk := list(itertools.islice(iterator, count)):
        yield chunk


def _is_a_stream(loader: Any) -> bool:
    return isinstance(loader.dataset, torch.utils.data.IterableDataset)


def _order_of(loader: Any) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _inner_sampler(loader: Any) -> Any:
    return getattr(_order_of(loader), "sampler", _order_of(loader))


def _like(loader: Any, order: Any = None, **changes: Any) -> Any:
    settings = {**{name: getattr(loader, name) for name in _SETTINGS}, **changes}
    if not settings["num_workers"]:
        settings.update(timeout=0, multiprocessing_context=None)
    order = _order_of(loader) if order is None else order
    if _is_a_stream(loader):
        settings.update(batch_size=loader.batch_size, drop_last=loader.drop_last)
    elif loader.batch_sampler is None:
        settings.update(batch_size=None, sampler=order)
    else:
        settings.update(batch_sampler=order)
    return torch.utils.data.DataLoader(loader.dataset, **settings)
