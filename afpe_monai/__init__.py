"""Anisotropic Fourier Feature Positional Encoding for MONAI."""

from afpe_monai import analysis, data, workflow
from afpe_monai.encodings import (
    AFPE,
    IFPE,
    LFPE,
    SPE,
    DistanceAFPE,
    LearnableEncoding,
    NoEncoding,
    PositionEncoding,
    RotaryAFPE,
    build_encoding,
)
from afpe_monai.errors import InputError
from afpe_monai.networks import AFPESliceViT, AFPEUNet, AFPEViT, FeretMLP, use_encoding
from afpe_monai.networks.registry import register_networks
from afpe_monai.version import __version__
from afpe_monai.zoo.predictor import Predictor, load_bundle

__all__ = [
    "AFPE",
    "IFPE",
    "LFPE",
    "SPE",
    "AFPESliceViT",
    "AFPEUNet",
    "AFPEViT",
    "DistanceAFPE",
    "FeretMLP",
    "InputError",
    "LearnableEncoding",
    "NoEncoding",
    "PositionEncoding",
    "Predictor",
    "RotaryAFPE",
    "__version__",
    "analysis",
    "build_encoding",
    "data",
    "load_bundle",
    "use_encoding",
    "workflow",
]

register_networks(AFPESliceViT, AFPEUNet, AFPEViT, FeretMLP)
