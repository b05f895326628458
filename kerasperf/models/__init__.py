"""The model zoo. Keras loads when the first model is created.

model = kp.models.create("resnet50", classes=10, pretrained="microsoft/resnet-50")
"""

from typing import TYPE_CHECKING

from kerasperf.models import pretrained
from kerasperf.models.registry import create, names
from kerasperf.runtime.lazy import lazy_exports

if TYPE_CHECKING:
    from kerasperf.models.ctc import CTCLoss, ctc_decode
    from kerasperf.models.decoding import BeamSearch
    from kerasperf.models.transformer_loss import TokenCrossentropy

__all__ = [
    "BeamSearch",
    "CTCLoss",
    "TokenCrossentropy",
    "create",
    "ctc_decode",
    "names",
    "pretrained",
]

__getattr__, _ = lazy_exports(
    __name__,
    {
        "ctc": ["CTCLoss", "ctc_decode"],
        "decoding": ["BeamSearch"],
        "transformer_loss": ["TokenCrossentropy"],
    },
)
