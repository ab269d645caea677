"""Plots of plain arrays. Each function returns a Matplotlib figure, which displays in a notebook and has `savefig`.

The figures bypass pyplot and leave `rcParams` unchanged, so they need not be closed.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
