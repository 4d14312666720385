"""Position encodings: functions from coordinates to features, wherever the coordinates come from."""

from afpe_monai.encodings.base import NoEncoding, PositionEncoding
from afpe_monai.encodings.factory import ENCODINGS, build_encoding
from afpe_monai.encodings.fourier import AFPE, IFPE, LFPE
from afpe_monai.encodings.learnable import LearnableEncoding
from afpe_monai.encodings.relative import DistanceAFPE, RotaryAFPE
from afpe_monai.encodings.sinusoidal import SPE

__all__ = [
    "AFPE",
    "ENCODINGS",
    "IFPE",
    "LFPE",
    "SPE",
    "DistanceAFPE",
    "LearnableEncoding",
    "NoEncoding",
    "PositionEncoding",
    "RotaryAFPE",
    "build_encoding",
]
