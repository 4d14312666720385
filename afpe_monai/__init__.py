"""Anisotropic Fourier Feature Positional Encoding for MONAI."""

from afpe_monai.encodings import AFPE, IFPE, LFPE, SPE, LearnableEncoding, NoEncoding, build_encoding
from afpe_monai.errors import InputError
from afpe_monai.networks import AFPEViT, FeretMLP, use_encoding
from afpe_monai.networks.registry import register_networks
from afpe_monai.version import __version__

__all__ = [
    "AFPE",
    "IFPE",
    "LFPE",
    "SPE",
    "AFPEViT",
    "FeretMLP",
    "InputError",
    "LearnableEncoding",
    "NoEncoding",
    "__version__",
    "build_encoding",
    "use_encoding",
]

register_networks(AFPEViT, FeretMLP)
