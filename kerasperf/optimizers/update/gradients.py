"""What an update is made from."""

import dataclasses

from kerasperf.backend.interface.tensors import Tensor


@dataclasses.dataclass(frozen=True)
class Gradients:
    """One micro-batch's gradients, by their variables' places in `State.trained`.

    Attributes:
        dense: Those that exist: whole, or for a place in `indices` only those rows.
        shares: m and w, where the update is Σ m·gradient / Σ w over all its batches.
        places: All the variables that were offered, with a gradient or without.
        scaled: Whether they carry the loss scale.
        groups: For losses that count by an amount of their own, that w and their m·gradient.
    """

    dense: dict[int, Tensor]
    shares: tuple[Tensor, Tensor]
    places: tuple[int, ...]
    scaled: bool
    groups: list[tuple[Tensor, dict[int, Tensor]]] = dataclasses.field(default_factory=list)
    indices: dict[int, Tensor] = dataclasses.field(default_factory=dict)
