"""Times data loading against pandas and Pillow: a 42,000-row Kaggle CSV, and a directory of photos at 150x150.

python experiments/benchmarks/data_loading.py csv [MNIST]
python experiments/benchmarks/data_loading.py photos DIRECTORY

Rounds are interleaved, and the median is reported. Imports are excluded and the files are in the page cache.
The cache of jaxdigits is empty for each cold run.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from jaxdigits.data import load_data
from jaxdigits.preprocessing.input_spec import prepare_training_inputs

KAGGLE_ROWS = 42_000
PHOTO_SIZE = (150, 150)


def compare_loaders(loaders, round_count, temporary_directory):
    """Print each loader's time and its speedup over the first. Each round starts with an empty cache."""
    seconds = {name: [] for name in loaders}
    for _ in range(round_count):
        with tempfile.TemporaryDirectory(dir=temporary_directory) as os.environ["JAXDIGITS_CACHE"]:
            for name, load in loaders.items():
                start_time = time.perf_counter()
                load()
                seconds[name].append(time.perf_counter() - start_time)
    baseline = statistics.median(next(iter(seconds.values())))
    for name, times in seconds.items():
        median = statistics.median(times)
        print(f"{name:22} {median:6.3f} s ({min(times):.3f} to {max(times):.3f})  {baseline / median:5.1f}x")


def make_csv_loaders(source, temporary_directory):
    digits = load_data(source or "mnist").splits["train"].take(slice(KAGGLE_ROWS))
    frame = pd.DataFrame(digits.x.reshape(len(digits), -1)).add_prefix("pixel")
    frame.insert(0, "label", digits.y)
    path = Path(temporary_directory) / "train.csv"
    frame.to_csv(path, index=False)
    np.testing.assert_array_equal(load_data(path).splits["all"].x, digits.x)
    return {"pandas.read_csv": lambda: pd.read_csv(path), "jaxdigits": lambda: load_data(path)}


def make_photo_loaders(directory, temporary_directory):
    paths = sorted(Path(directory).rglob("*.jpg"))
    print(f"{len(paths):,} photos, {sum(len(path.read_bytes()) for path in paths) / 1e6:.0f} MB")

    def load_with_pillow():
        return np.stack([np.asarray(Image.open(path).convert("RGB").resize(PHOTO_SIZE)) for path in paths])

    def load_with_jaxdigits():
        return [prepare_training_inputs(split, image_size=PHOTO_SIZE) for split in load_data(directory).splits.values()]

    return {
        "Pillow loop": load_with_pillow,
        "jaxdigits, cold cache": load_with_jaxdigits,
        "jaxdigits, warm cache": load_with_jaxdigits,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("format", choices=["csv", "photos"])
    parser.add_argument("data", nargs="?")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if args.format == "photos" and not args.data:
        parser.error("photos requires a directory")
    with tempfile.TemporaryDirectory() as temporary_directory:
        make_loaders = make_csv_loaders if args.format == "csv" else make_photo_loaders
        compare_loaders(make_loaders(args.data, temporary_directory), args.rounds, temporary_directory)


if __name__ == "__main__":
    main()
