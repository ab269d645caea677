"""Accuracy on real handwriting: a recipe trained only on MNIST, evaluated on scans, photos and synthetic pages.

python -m experiments.benchmarks.handwriting_accuracy MNIST SCANS PHOTOS [--recipe NAME] [--seeds 3] [--pages 100]

SCANS and PHOTOS have a subdirectory for each digit. A scan's name starts with its writer, as in w04_123.png, and a
photo's name ends with a number. Finished runs are reused.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np

import jaxdigits as jd
from tests.support.synthetic_pages import PAGE_STYLES, make_page

TUNING_WRITERS = {"w02", "w06", "w10", "w14", "w18"}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
for name in ("mnist", "scans", "photos"):
    parser.add_argument(name)
parser.add_argument("--recipe", default="mnist-robust")
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--pages", type=int, default=100, help="per style, plus a quarter as many blank pages")
arguments = parser.parse_args()

mnist = jd.load_data(arguments.mnist)
runs = [
    jd.fit(arguments.recipe, mnist, seed=seed, out=f"runs/{arguments.recipe}-{seed}", resume=True)
    for seed in range(arguments.seeds)
]
logging.getLogger("jaxdigits").setLevel(logging.ERROR)


def print_accuracy(name, is_correct):
    """`is_correct` has shape (seeds, images)."""
    per_seed = ", ".join(f"{100 * accuracy:.2f}" for accuracy in is_correct.mean(axis=1))
    print(f"| {name} | {is_correct.shape[1]:,} | {is_correct.mean():.2%} | {per_seed} |", flush=True)


def evaluate_directory(directory):
    """Return whether each run classifies each image correctly, and the image names."""
    evaluations = [jd.evaluate(run, directory, handwriting=True) for run in runs]
    names = [Path(path).stem for path in jd.load_data(directory).splits["all"].ids]
    return np.array([evaluation.predicted == evaluation.targets for evaluation in evaluations]), names


print("Seconds of training:", ", ".join(f"{run.seconds['total']:.0f}" for run in runs))
print("\n| Data | Images | Mean | Seeds |\n| --- | --- | --- | --- |")
print_accuracy("MNIST test set", np.array([run.test.predicted == run.test.targets for run in runs]))
for name, directory, is_tuning_image in (
    ("Scans", arguments.scans, lambda name: name.split("_")[0] in TUNING_WRITERS),
    ("Photos", arguments.photos, lambda name: int(name.split("_")[-1]) % 2 == 0),
):
    is_correct, names = evaluate_directory(directory)
    tuning_mask = np.array([is_tuning_image(name) for name in names])
    for subset, mask in (("held out", ~tuning_mask), ("tuning half", tuning_mask), ("all", slice(None))):
        print_accuracy(f"{name}, {subset}", is_correct[:, mask])

print("\n| Synthetic pages, first seed | Correct digits | Detected blanks |\n| --- | --- | --- |")
digits, rng = mnist.splits["test"].take(slice(arguments.pages)), np.random.default_rng(0)
for style_name, style in PAGE_STYLES.items() if arguments.pages else ():
    with tempfile.TemporaryDirectory() as directory:
        for index, digit in enumerate([*digits.x, *[None] * (len(digits) // 4)]):
            make_page(digit, style, rng).save(Path(directory, f"{index}.bmp"))
        labels = jd.predict(runs[0], directory, handwriting=True).labels.astype(str)
    is_correct, is_blank = labels[: len(digits)] == digits.y.astype(str), labels[len(digits) :] == "blank"
    print(
        f"| {style_name} | {is_correct.sum()} of {len(is_correct)} | {is_blank.sum()} of {len(is_blank)} |", flush=True
    )
