"""From a scan to a prediction: a model in memory, and the choice of model for each scan."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
