"""A custom training loop for `tiny-cnn`, checked against PyTorch with the same weights and batches. Requires torch."""

from pathlib import Path

import jax
import numpy as np
import torch
from torch import nn

import jaxdigits as jd

# Noisy 6x6 images with a bar: vertical in class 1, horizontal in class 0.
generator = np.random.default_rng(0)
x, y = generator.normal(0, 0.3, (1000, 6, 6)).astype("f4"), generator.integers(2, size=1000)
for image, is_vertical in zip(x, y, strict=True):
    (image.T if is_vertical else image)[generator.integers(1, 5)] += 1
Path("runs").mkdir(exist_ok=True)
np.savez("runs/bars.npz", x=x, y=y)

run = jd.fit("tiny-cnn", "runs/bars.npz", progress=False)
print(f"{run.validation}, {run.seconds['train']:.2f} s")

learner = jd.Learner(jd.recipe("tiny-cnn"), jd.load_data("runs/bars.npz"))
state, step = learner.init(jax.random.key(0)), jax.jit(learner.step)

network = nn.Sequential(nn.Conv2d(1, 1, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(4, 1))
for layer, name, axes in ((network[0], "Conv_0", (3, 2, 0, 1)), (network[4], "Dense_0", (1, 0))):
    layer.weight.data = torch.tensor(np.array(state.params[name]["kernel"]).transpose(axes).copy())
    layer.bias.data = torch.tensor(np.array(state.params[name]["bias"]))
optimizer = torch.optim.SGD(network.parameters(), lr=0.1)

differences = []
for indices in np.concatenate([generator.permutation(800) for _ in range(10)]).reshape(-1, 20):
    state, metrics = step(state, jd.Batch(x[indices], y[indices]))
    logits = network(torch.tensor(np.array(state.scaling.inputs.transform(x[indices, None]))))[:, 0]
    loss = nn.functional.binary_cross_entropy_with_logits(logits, torch.tensor(y[indices]).float())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    differences.append(abs(loss.item() - float(metrics["loss"])))
print(f"max difference from PyTorch's loss in {len(differences)} steps: {max(differences):.1e}; loss {loss.item():.3f}")
