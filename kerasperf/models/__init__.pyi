from . import pretrained as pretrained
from .acoustic import AcousticModel as AcousticModel
from .ctc import CTCLoss as CTCLoss, ctc_decode as ctc_decode
from .decoding import BeamSearch as BeamSearch
from .registry import create as create, names as names
from .transformer_loss import TokenCrossentropy as TokenCrossentropy
from .translator import TranslationModel as TranslationModel
