"""What the pipeline needs from a store of encoded images."""

from typing import Any, Protocol


class Source(Protocol):
    """Encoded images that can be read by their index, in TensorFlow's graph or in Python."""

    def __len__(self) -> int: ...

    def name(self, index: int) -> str:
        """What a message calls the example."""

    def read(self, index: int) -> bytes:
        """The encoded image. Raises `BrokenImage` with the cause if it cannot be read."""

    def sizes(self) -> list[int]:
        """For each example, a number that changes with its size in bytes."""

    def locate(self, indices: Any) -> Any:
        """Tensors, each with a row for every index, that say where the examples are."""

    def fetch(self, location: Any) -> tuple[Any, Any]:
        """The encoded image at one such row, and its object boxes, of shape [1, boxes, 4]."""
