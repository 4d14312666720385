"""Networks that take their positions from an encoding. Importing them registers them with MONAI."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from monai.networks import blocks as monai_blocks
from monai.networks import nets
from torch import nn

from afpe_monai.networks.blocks import AFPEConv
from afpe_monai.networks.feret import FeretMLP
from afpe_monai.networks.positions import use_encoding
from afpe_monai.networks.segnet import AFPESegNet
from afpe_monai.networks.slices import AFPESliceViT
from afpe_monai.networks.unet import AFPEUNet
from afpe_monai.networks.vit import AFPEViT

__all__ = ["AFPEConv", "AFPESegNet", "AFPESliceViT", "AFPEUNet", "AFPEViT", "FeretMLP", "use_encoding"]

# With an underscore, or `from monai.networks.nets import *` would rebind the name of our package.
SHIM_MODULE = "monai.networks.nets._afpe_monai"


def register_networks(*networks: type[nn.Module], into: ModuleType = nets) -> None:
    """Make each network resolve as `X` in a module of MONAI's, and as the bare `_target_` name `X`.

    MONAI looks bare names up among callables whose `__module__` is a loaded `monai.*` module. Rewriting the
    classes' own `__module__` would break unpickling, so a shim module holds a factory for each instead.
    """
    shim = sys.modules.setdefault(SHIM_MODULE, ModuleType(SHIM_MODULE))
    setattr(nets, SHIM_MODULE.rpartition(".")[2], shim)
    for network in networks:
        setattr(into, network.__name__, network)
        setattr(shim, network.__name__, _factory(network))


def _factory(network: type[nn.Module]) -> Callable[..., nn.Module]:
    @functools.wraps(network, assigned=("__name__", "__qualname__", "__doc__"), updated=())
    def build(*args: Any, **kwargs: Any) -> nn.Module:
        return network(*args, **kwargs)

    build.__module__ = SHIM_MODULE
    return build


register_networks(AFPESegNet, AFPESliceViT, AFPEUNet, AFPEViT, FeretMLP)
register_networks(AFPEConv, into=monai_blocks)
