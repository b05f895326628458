"""The model zoo. Keras loads when the first model is created.

model = kp.models.create("resnet50", classes=10, pretrained="microsoft/resnet-50")
"""

from kerasperf.models import pretrained
from kerasperf.models.registry import create, names

__all__ = ["create", "names", "pretrained"]
