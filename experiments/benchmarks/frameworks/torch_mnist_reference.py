"""The fastest published recipe for 99% on MNIST (tuomaso/train_mnist_fast), reimplemented from its description.

python experiments/benchmarks/frameworks/torch_mnist_reference.py DIRECTORY_OF_GZIPPED_IDX_FILES
"""

import gzip
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH_SIZE = 256


def enable_optimizations():
    """XLA enables the equivalents of all three by default."""
    torch.set_flush_denormal(True)
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.allow_tf32 = True


def synchronize():
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def read_split(directory, split):
    def read_idx(name, header_size):
        content = gzip.decompress(Path(directory, f"{split}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header_size), device=DEVICE)

    images = read_idx("images-idx3", 16).view(-1, 1, 28, 28).float()
    return images.div_(255).sub_(0.1307).div_(0.3081), read_idx("labels-idx1", 8).long()


def train(x, y, seed):
    """Train for one epoch, and return the network and the elapsed seconds."""
    torch.manual_seed(seed)
    network = nn.Sequential(
        *(nn.Conv2d(1, 24, 5), nn.MaxPool2d(2), nn.ReLU(inplace=True)),
        *(nn.Conv2d(24, 32, 3), nn.MaxPool2d(2), nn.ReLU(inplace=True)),
        *(nn.Flatten(), nn.Linear(800, 256), nn.ReLU(inplace=True), nn.Linear(256, 10)),
    ).to(DEVICE, memory_format=torch.channels_last)
    batch_indices = torch.randperm(len(x), device=DEVICE).split(BATCH_SIZE)
    optimizer = torch.optim.Adam(network.parameters(), betas=(0.7, 0.9), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, len(batch_indices), cycle_momentum=False)
    start_time = time.perf_counter()
    for indices in batch_indices:
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(x[indices]), y[indices]).backward()
        optimizer.step()
        schedule.step()
    synchronize()
    return network, time.perf_counter() - start_time


@torch.inference_mode()
def compute_accuracy(network, x, y):
    predictions = torch.cat([network(batch).argmax(1) for batch in x.split(BATCH_SIZE)])
    return (predictions == y).float().mean().item()


if __name__ == "__main__":
    enable_optimizations()
    network, seconds = train(*read_split(sys.argv[1], "train"), seed=0)
    print(
        f"Trained in {seconds:.2f} s. Test accuracy: {compute_accuracy(network, *read_split(sys.argv[1], 't10k')):.2%}"
    )
