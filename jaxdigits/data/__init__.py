"""Data loading: readers that turn files and arrays into validated NumPy inputs and labels. Does not import JAX."""

from jaxdigits.data.dataset import Dataset
from jaxdigits.data.hashing import compute_fingerprint, hash_examples
from jaxdigits.data.images import ImageFiles
from jaxdigits.data.inspection import inspect_data
from jaxdigits.data.labels import Classes, encode_labels, find_classes
from jaxdigits.data.loading import DataSource, load_data, load_labeled_data
from jaxdigits.data.split import Split
from jaxdigits.data.splitting import split_indices
