"""Faster subclasses of Keras's layers, with the same weights and the same results.

Importing this package registers them, so that a saved model that uses them can be loaded.
"""

from kerasperf.layers.convolution import Conv1D, Conv2D
from kerasperf.layers.normalization import BatchNormalization
from kerasperf.layers.pooling import AveragePooling2D, MaxPooling2D

__all__ = ["AveragePooling2D", "BatchNormalization", "Conv1D", "Conv2D", "MaxPooling2D"]
