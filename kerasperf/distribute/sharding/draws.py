"""Makes the workers' Python code draw the same random numbers, or different ones.

The order of the data must be the same on all workers, and its augmentation must not be. Both come
from the same generators: Python's, NumPy's and PyTorch's global ones, and any that the data holds.
"""

import contextlib
import os
import random
import secrets
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.random import mtrand

from kerasperf.distribute import job
from kerasperf.distribute.sharding.fingerprints import gather
from kerasperf.distribute.sharding.kinds import comes_from

lock = threading.RLock()  # the global generators serve one `Draws` at a time
_entropy: Callable[[int], int] = secrets.randbits
os.register_at_fork(after_in_child=lambda: set_entropy(secrets.randbits))  # or loaders draw alike


def is_generator(value: object) -> bool:
    if isinstance(value, random.SystemRandom):
        return False
    kinds = random.Random, np.random.Generator, np.random.RandomState
    return isinstance(value, kinds) or comes_from(value, "torch", "Generator")


def global_generators() -> list[Any]:
    """PyTorch's is None until it is imported."""
    return [random, np.random, getattr(sys.modules.get("torch"), "default_generator", None)]


def state_of(generator: Any) -> Any:
    """As JSON values."""
    if generator is None:
        return None
    if hasattr(generator, "getstate"):
        return _plain(generator.getstate())
    if hasattr(generator, "manual_seed"):
        return generator.get_state().tolist()
    if isinstance(generator, np.random.Generator):
        return _plain(generator.bit_generator.state)
    return _plain(generator.get_state(legacy=False))


def set_states(generators: Sequence[Any], states: Sequence[Any]) -> None:
    for generator, state in zip(generators, states, strict=True):
        if generator is None or state is None:
            continue
        if hasattr(generator, "setstate"):
            generator.setstate((state[0], tuple(state[1]), state[2]))
        elif hasattr(generator, "manual_seed"):
            generator.set_state(sys.modules["torch"].ByteTensor(state))
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        else:
            generator.set_state(state)


def reseed(generators: Sequence[Any], *numbers: int) -> None:
    for place, generator in enumerate(generators):
        seed = mixed(*numbers, place)
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        elif generator is not None:
            getattr(generator, "manual_seed", generator.seed)(seed)


def mixed(*numbers: int) -> int:
    """A positive seed of 31 bits that depends on all the numbers."""
    return (
        int(np.random.SeedSequence([abs(int(n)) for n in numbers]).generate_state(1)[0] >> 1) or 1
    )


def new_seed() -> int:
    """It repeats from run to run if NumPy's global generator is seeded."""
    with lock:
        return int(np.random.randint(1, 2**31 - 1))


def common_seed() -> int:
    """Rank 0's `new_seed`. Collective."""
    return gather(new_seed())[0]


def first_states(generators: Sequence[Any]) -> list[Any]:
    """Those that the generators have on rank 0. Collective."""
    return gather(None if job.rank() else list(map(state_of, generators)))[0]


class Draws:
    """Within this context, the global generators go on with a stream of their own.

    So do those that are made with no seed, such as `np.random.default_rng()`.
    """

    def __init__(self, seed: int) -> None:
        self._entropy = random.Random(seed)
        self._python = random.Random(mixed(seed, 1)).getstate()
        self._numpy: np.random.BitGenerator = np.random.MT19937(mixed(seed, 2))
        self._torch, self._torch_state = global_generators()[2], None
        if self._torch is not None:
            self._torch_state = type(self._torch)().manual_seed(mixed(seed, 3)).get_state()

    def __enter__(self) -> None:
        lock.acquire()
        self._swap()
        self._outer_entropy = set_entropy(self._entropy.getrandbits)

    def __exit__(self, *_: object) -> None:
        set_entropy(self._outer_entropy)
        self._swap()
        lock.release()

    def _swap(self) -> None:
        python, numpy = random.getstate(), mtrand.get_bit_generator()
        random.setstate(self._python)
        mtrand.set_bit_generator(self._numpy)
        self._python, self._numpy = python, numpy
        if self._torch is not None:
            state = self._torch.get_state()
            self._torch.set_state(self._torch_state)
            self._torch_state = state


@contextlib.contextmanager
def as_on_first(generators: Sequence[Any], *, rewind: bool = False) -> Iterator[None]:
    """Within this, all workers draw what rank 0 does, from these generators and unseeded new ones.

    Rank 0's go on from there, unless they are to `rewind`. Collective.
    """
    first, seed = first_states(generators), gather(_entropy(31))[0]
    with lock:
        own = list(map(state_of, generators))
        set_states(generators, first)
        entropy = set_entropy(random.Random(seed).getrandbits)
        try:
            yield
        finally:
            set_entropy(entropy)
            if job.rank() or rewind:
                set_states(generators, own)


@contextlib.contextmanager
def apart(held: Sequence[Any] = ()) -> Iterator[None]:
    """Within this, no worker draws what rank 0 does. Generators that agreed do so again after it.

    Collective.
    """
    generators = [*global_generators(), *held]
    alike = [
        generator if job.rank() and state_of(generator) == state else None
        for generator, state in zip(generators, first_states(generators), strict=True)
    ]
    own = list(map(state_of, alike))
    reseed(
        alike,
        hash(random.getstate()[1]),
        int(np.random.get_state(legacy=False)["state"]["key"][0]),
        job.rank(),
    )
    try:
        yield
    except BaseException:
        set_states(alike, own)  # the other workers may not be there to ask
        raise
    set_states(alike, first_states(generators))


def set_entropy(source: Callable[[int], int]) -> Callable[[int], int]:
    """Changes where NumPy takes a seed from if it is given none. Returns the earlier source."""
    global _entropy
    earlier, _entropy = _entropy, source
    vars(np.random.bit_generator)["randbits"] = source
    return earlier


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(member) for key, member in value.items()}
    if isinstance(value, tuple):
        return [list(member) if isinstance(member, tuple) else member for member in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
