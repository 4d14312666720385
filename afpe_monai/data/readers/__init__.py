"""Readers that turn users' files into `MetaTensor`s with one axis order, or one line of error."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
