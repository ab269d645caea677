"""Ablations: the effect of each training technique on validation accuracy, one at a time.

python experiments/benchmarks/ablations.py MNIST

It trains on 1,000 digits, where differences are large enough to measure cheaply, and validates on 10,000 others.
"""

import sys

import jaxdigits as jd
from jaxdigits import BatchNorm, Conv, Dense, Pool, Residual

digits = jd.load_data(sys.argv[1]).splits["train"]
data = jd.Dataset(digits.x[:1000], digits.y[:1000], validation=(digits.x[-10_000:], digits.y[-10_000:]))

stem, head = (Conv(16, 5), Pool(), BatchNorm()), (Conv(32), Pool(), BatchNorm(), Dense(64), BatchNorm())
block = Conv(16, padding="same"), BatchNorm(), Conv(16, padding="same", activation="none"), BatchNorm()
baseline = jd.Recipe(
    model=(*stem, *head), optimizer=jd.Optimizer(learning_rate=0.01), schedule=jd.Schedule("one-cycle")
)
baseline = baseline.replace(steps=600, validate_every=600)
constant_rate = baseline.replace(schedule="constant", augment={"elastic": 0.08})  # gives the EMA noise to average out
low_rate = baseline.replace({"optimizer.learning_rate": 1e-3})

pairs = {
    "label smoothing 0.1": (baseline, baseline.replace(label_smoothing=0.1)),
    "elastic 0.08": (baseline, baseline.replace(augment={"elastic": 0.08})),
    "cutout 0.3": (baseline, baseline.replace(augment={"cutout": 0.3})),
    "Muon": (baseline, baseline.replace({"optimizer": "muon", "optimizer.learning_rate": 0.01})),
    "averaging 0.2, with elastic and a constant rate": (constant_rate, constant_rate.replace(averaging=0.2)),
    "a stride for the first pool": (baseline, baseline.replace(model=(Conv(16, 6, stride=2), BatchNorm(), *head))),
    "a residual block": (baseline, baseline.replace(model=(*stem, Residual(block), *head))),
    "find_rate, against 0.001": (
        low_rate,
        low_rate.replace({"optimizer.learning_rate": jd.find_rate(low_rate, data).suggestion}),
    ),
}
recipes = {recipe for pair in pairs.values() for recipe in pair}
studies = {recipe: jd.repeat(recipe, data, seeds=4, progress=False) for recipe in recipes}

print("| Technique | Without | With | Gain (95% CI) | FLOPs |\n| --- | --- | --- | --- | --- |")
for name, pair in pairs.items():
    baseline_study, variant_study = (studies[recipe] for recipe in pair)
    gain = jd.compare(variant_study, baseline_study)
    gain_text = "{:+.2f} ({:+.2f} to {:+.2f})".format(*(100 * value for value in (gain.difference, *gain.interval)))
    flops_ratio = jd.summary(pair[1]).flops / jd.summary(pair[0]).flops
    print(f"| {name} | {baseline_study.mean:.2%} | {variant_study.mean:.2%} | {gain_text} | {flops_ratio:.2f}x |")
