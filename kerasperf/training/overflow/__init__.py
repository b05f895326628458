"""Finds the layers that leave float16's range, and moves them to float32."""

from kerasperf.backend.promotion import promoted_layers as promoted_layers
from kerasperf.training.overflow.repair import watch_overflow as watch_overflow
from kerasperf.training.overflow.report import find_overflow as find_overflow
