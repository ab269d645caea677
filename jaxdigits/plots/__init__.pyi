# The public names. `__init__.py` reads this file, and imports each name on first use.
from .architecture import network as network
from .confidence_intervals import spread as spread
from .images import activations as activations
from .images import augmented as augmented
from .images import mistakes as mistakes
from .images import samples as samples
from .metrics import class_counts as class_counts
from .metrics import confusion as confusion
from .metrics import curves as curves
from .metrics import rate_search as rate_search
from .predictions import decision_boundary as decision_boundary
from .predictions import regression_fit as regression_fit
