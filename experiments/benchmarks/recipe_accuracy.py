"""The accuracy of image recipes: the mean and standard deviation over seeds.

python experiments/benchmarks/recipe_accuracy.py DATA RECIPE... [--seeds 3]

It evaluates the test split if the data has one, else the validation split. Finished runs are reused.
"""

import argparse
import statistics
from pathlib import Path

import jaxdigits as jd

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("recipes", nargs="+")
parser.add_argument("--seeds", type=int, default=3)
arguments = parser.parse_args()
output_directory = Path("runs", Path(arguments.data).name)

print("| Recipe | Split | Mean | Std | Seeds | Seconds |\n| --- | --- | --- | --- | --- | --- |")
for name in arguments.recipes:
    runs = [
        jd.fit(name, arguments.data, seed=seed, out=output_directory / f"{name}-{seed}", resume=True)
        for seed in range(arguments.seeds)
    ]
    evaluations = [run.test or run.validation for run in runs]
    accuracies = [100 * evaluation.accuracy for evaluation in evaluations]
    std = f"{statistics.stdev(accuracies):.2f}" if len(accuracies) > 1 else "-"
    per_seed = ", ".join(f"{accuracy:.2f}" for accuracy in accuracies)
    seconds = ", ".join(f"{run.history.seconds.iloc[-1]:.1f}" for run in runs)
    print(
        f"| {name} | {evaluations[0].split} | {statistics.mean(accuracies):.2f}% | {std} | {per_seed} | {seconds} |",
        flush=True,
    )
