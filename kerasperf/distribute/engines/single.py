"""The engine of a process that works alone."""

from collections.abc import Sequence

from kerasperf.distribute.engines.engine import Engine, Tensor
from kerasperf.distribute.exchange.exchange import Exchange, Slot


class SingleEngine(Engine):
    """Every collective returns what it was given."""

    name = "single"
    rank = local_rank = 0
    size = local_size = 1

    def allreduce(self, tensors: Sequence[Tensor], name: str) -> list[Tensor]:
        return list(tensors)

    def allgather(self, tensor: Tensor, name: str) -> Tensor:
        return tensor

    def alltoall(self, matrix: Tensor, name: str) -> Tensor:
        return matrix

    def broadcast(self, tensors: Sequence[Tensor], name: str) -> list[Tensor]:
        return list(tensors)

    def exchange(
        self,
        name: str,
        slots: Sequence[Slot],
        route: str = "auto",
        compression: str | None = None,
        *,
        in_waves: bool = True,
    ) -> Exchange:
        raise ValueError(f"A worker that is alone has nobody to exchange {name!r} with.")

    def poll(self, question: str, own: int) -> list[int]:
        return [own]
