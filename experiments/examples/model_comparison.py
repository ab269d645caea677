"""Compares models with confidence intervals: linear, MLP, CNN, augmentation, BatchNorm, and an ensemble.

python experiments/examples/model_comparison.py [DATA]    # DATA defaults to the bundled mnist-sample
"""

import sys
from itertools import pairwise

import jaxdigits as jd

data = jd.load_data(sys.argv[1] if sys.argv[1:] else "mnist-sample")
recipes = "mnist-linear", "mnist-mlp", "mnist-cnn", "mnist-cnn-aug", "mnist-cnn-bn"
studies = {name: jd.repeat(name, data, seeds=4, out=f"runs/comparison/{name}", resume=True) for name in recipes}

for name, study in studies.items():
    print("{:14} {:.2%}  ({:.2%} to {:.2%})".format(name, study.mean, *study.interval))
for baseline, candidate in pairwise(recipes):
    print(f"{candidate} against {baseline}:", jd.compare(studies[candidate], studies[baseline]))

final_study = studies[recipes[-1]]
print("Ensemble of its seeds:", final_study.ensemble)
final_study.plot().savefig("runs/comparison/final.png")
