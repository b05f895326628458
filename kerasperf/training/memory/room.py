"""How much of a worker's memory is left for a step."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import keras

from kerasperf import backend
from kerasperf.backend.adapter import Adapter
from kerasperf.backend.interface.tensors import Variable
from kerasperf.distribute import job
from kerasperf.optimizers.distributed import distributed_in, driver_of
from kerasperf.optimizers.held import optimizers_of
from kerasperf.runtime import allocator, memory

_SPARE = 0.03  # of the budget, for what no trace shows, such as the batches that wait


class Room(NamedTuple):
    """Bytes, at one moment.

    Attributes:
        others: What is in use beside the model's variables: on a CPU, the program and its data.
    """

    budget: float
    others: int

    def for_step(self, model: keras.Model) -> float:
        return (1 - _SPARE) * self.budget - self.others - weights_of(model) - state_of(model)


def measure(model: keras.Model, budget: memory.Budget, *, exactly: bool) -> Room:
    """`exactly` takes a moment, and slows the next step. Without it, `others` may be too high."""
    if exactly:
        allocator.give_back()
    if backend.setup.current_device().is_gpu:
        (used, limit), to_come = backend.memory.gpu_bytes() or (0, math.inf), 0
    else:
        used = memory.host_bytes(with_files=budget != "auto") - backend.memory.pooled_host_bytes()
        to_come = _copy_of(model) if Adapter.of(model).is_copied else 0
        limit = memory.host_limit(job.engine().local_size if job.has_peers() else 1)
    others = max(used - weights_of(model) - state_of(model), 0) + to_come
    return Room(budget if isinstance(budget, int) else limit, others)


def _copy_of(model: keras.Model) -> int:
    """What a checkpoint is written from. It has the shards of all workers."""
    parts = job.size() if any(driver_of(one).is_sharded for one in distributed_in(model)) else 1
    return weights_of(model) + parts * state_of(model)


def weights_of(model: keras.Model) -> int:
    return bytes_in(model.variables)


def state_of(model: keras.Model) -> int:
    """That of its optimizers."""
    return bytes_in(v for optimizer in optimizers_of(model) for v in optimizer.variables)


def bytes_in(variables: Iterable[Variable]) -> int:
    return sum(math.prod(v.shape) * _width(v.dtype) for v in {id(v): v for v in variables}.values())


def _width(dtype: str) -> int:
    return next((bits // 8 for bits in (64, 32, 16) if dtype.endswith(str(bits))), 1)
