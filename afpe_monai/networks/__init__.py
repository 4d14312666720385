"""Networks that take their positions from an encoding."""

from afpe_monai.networks.feret import FeretMLP
from afpe_monai.networks.registry import register_networks
from afpe_monai.networks.slices import AFPESliceViT
from afpe_monai.networks.swap import use_encoding
from afpe_monai.networks.unet import AFPEUNet
from afpe_monai.networks.vit import AFPEViT

__all__ = ["AFPESliceViT", "AFPEUNet", "AFPEViT", "FeretMLP", "use_encoding"]

register_networks(AFPESliceViT, AFPEUNet, AFPEViT, FeretMLP)
