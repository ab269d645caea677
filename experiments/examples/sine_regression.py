"""Regression: `sine-mlp` on a noisy sine. The error on the next period shows that it cannot extrapolate."""

import numpy as np

import jaxdigits as jd

NOISE_STD = 0.1

generator = np.random.default_rng(0)
x = generator.uniform(0, 2 * np.pi, 5000)
data = jd.Dataset(x, np.sin(x) + generator.normal(0, NOISE_STD, len(x)))

runs = [jd.fit("sine-mlp", data, seed=seed, progress=False) for seed in range(3)]
errors = np.array([run.test.mae for run in runs])
print(f"noise floor: MAE {NOISE_STD * np.sqrt(2 / np.pi):.4f}")
print(f"sine-mlp: test MAE {errors.mean():.4f} +- {errors.std(ddof=1):.4f}, {runs[-1].seconds['train']:.1f} s")

next_period = np.linspace(2 * np.pi, 4 * np.pi, 1000)
print(f"next period: MAE {jd.evaluate(runs[0], jd.Dataset(next_period, np.sin(next_period))).mae:.2f}")
print(jd.report(runs[0], data, out="runs/sine.html"))
