"""Rebuilds the bundled `mnist-sample` from the full MNIST.

python experiments/build_mnist_sample.py [DATA]
"""

import argparse
import gzip
import struct

import numpy as np

from jaxdigits.data import load_data, split_indices
from jaxdigits.data.loading import SAMPLE_DIRECTORY

SIZES = {"train": 10_000, "test": 2_000}


def write_idx(path, values):
    header = struct.pack(f">HBB{values.ndim}I", 0, 0x08, values.ndim, *values.shape)
    path.write_bytes(gzip.compress(header + values.astype(np.uint8).tobytes(), mtime=0))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", default="mnist", help="a directory of MNIST's IDX files (default: download)")
    mnist = load_data(parser.parse_args().data)
    for name, size in SIZES.items():
        full = mnist.splits[name]
        _, indices = split_indices(full.y, len(full), [size / len(full)], seed=0)
        write_idx(SAMPLE_DIRECTORY / f"{name}-images-idx3-ubyte.gz", full.x[indices, :, :, 0])
        write_idx(SAMPLE_DIRECTORY / f"{name}-labels-idx1-ubyte.gz", full.y[indices])
    print(load_data("mnist-sample"))


if __name__ == "__main__":
    main()
