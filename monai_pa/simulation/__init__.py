"""A physics-based PA and US simulator of the paper's study. Scores on its scans do not predict scores on people."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
