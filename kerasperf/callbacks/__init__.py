"""Keras callbacks."""

from typing import TYPE_CHECKING

from kerasperf.runtime.lazy import lazy_exports

if TYPE_CHECKING:
    from kerasperf.callbacks.checkpoint import Checkpoint
    from kerasperf.callbacks.throughput import Throughput
    from kerasperf.callbacks.timeline import Timeline

__all__ = ["Checkpoint", "Throughput", "Timeline"]

__getattr__, __dir__ = lazy_exports(
    __name__,
    {"checkpoint": ["Checkpoint"], "throughput": ["Throughput"], "timeline": ["Timeline"]},
)
