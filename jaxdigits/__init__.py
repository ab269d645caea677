"""Fast, right-by-default training of image classifiers and small tabular models on JAX.

Names load on first use, so importing this package starts nothing and changes no setting.
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
