"""Preprocessing, augmentation and decoding, as MONAI transforms. Configs name the classes by this package."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
