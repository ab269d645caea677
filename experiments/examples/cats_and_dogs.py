"""Trains `cats-dogs` on photos in class directories, and the same network without augmentation, which overfits.

python experiments/examples/cats_and_dogs.py PHOTOS    # a directory with train/ and validation/
"""

import resource
import sys

import jaxdigits as jd

photo_directory = sys.argv[1]
runs = {
    "augmented": jd.fit("cats-dogs", photo_directory, out="runs/cats-dogs", resume=True),
    "unaugmented": jd.fit(
        "cats-dogs", photo_directory, augment=None, steps=1500, out="runs/cats-dogs-unaugmented", resume=True
    ),
}
for name, run in runs.items():
    recent = run.history.tail(5).mean()
    print(f"{name}: best epoch {run.best_epoch}, {run.validation}, {run.history.seconds.iloc[-1]:.0f} s")
    print(f"  last 5 epochs: training {recent.accuracy:.1%}, validation {recent.validation_accuracy:.1%}")
    print(f"  report: {jd.report(run)}")
print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB")
