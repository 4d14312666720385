"""Anisotropic Fourier Feature Positional Encoding for MONAI."""

import lazy_loader
import wrapt

# Importing MONAI takes seconds, so each name in __init__.pyi is imported at its first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


@wrapt.when_imported("monai")
def _join_monai(_: object) -> None:
    import afpe_monai.networks  # noqa: F401 (it registers them)
