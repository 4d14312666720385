"""Position encodings: functions from coordinates to features, wherever the coordinates come from."""

from afpe_monai.encodings.base import LearnableEncoding, NoEncoding, PositionEncoding
from afpe_monai.encodings.factory import ENCODINGS, build_encoding
from afpe_monai.encodings.fourier import AFPE, IFPE, LFPE, SPE, DistanceAFPE, RotaryAFPE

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
