"""Tabular classification: `points-mlp` on three overlapping Gaussian clusters, against the Bayes classifier."""

import numpy as np
import pandas as pd

import jaxdigits as jd

CENTERS = np.array([[0.0, 0.0], [2.5, 0.0], [1.25, 2.2]])
CLASS_NAMES = np.array(["ash", "birch", "cedar"])


def sample_clusters(count, seed):
    generator = np.random.default_rng(seed)
    classes = generator.integers(3, size=count)
    points = CENTERS[classes] + generator.standard_normal((count, 2))
    return pd.DataFrame({"width": points[:, 0], "height": points[:, 1], "tree": CLASS_NAMES[classes]})


train, test = sample_clusters(1500, seed=0), sample_clusters(100_000, seed=1)
# With equal priors and equal isotropic covariances, the Bayes classifier selects the nearest center.
nearest = np.linalg.norm(test[["width", "height"]].to_numpy()[:, None] - CENTERS, axis=2).argmin(1)
print(f"Bayes accuracy: {np.mean(CLASS_NAMES[nearest] == test.tree):.2%}")

runs = [jd.fit("points-mlp", train, target="tree", seed=seed, progress=False) for seed in range(3)]
accuracies = np.array([jd.evaluate(run, test).accuracy for run in runs])
print(f"points-mlp: {accuracies.mean():.2%} +- {accuracies.std(ddof=1):.2%}, {runs[-1].seconds['train']:.1f} s")
print(jd.report(runs[0], train, out="runs/points.html"))
