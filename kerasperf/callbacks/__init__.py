"""Keras callbacks."""

from typing import TYPE_CHECKING

from kerasperf.runtime.lazy import lazy_exports

if TYPE_CHECKING:
    from kerasperf.callbacks.throughput import Throughput

__all__ = ["Throughput"]

__getattr__, __dir__ = lazy_exports(__name__, {"throughput": ["Throughput"]})
