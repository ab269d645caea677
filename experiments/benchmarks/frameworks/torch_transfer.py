"""Transfer learning in PyTorch: a linear head on cached ResNet-18 features. Prints the validation accuracy.

python -m experiments.benchmarks.frameworks.torch_transfer PHOTOS
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import timm
import torch
from PIL import Image
from torch.fx.experimental.optimization import fuse
from torchvision.datasets import ImageFolder

BATCH_SIZE = 4  # the fastest of 4, 8, 16 and 32 on the CPU

photo_directory, image_size = sys.argv[1], (224, 224)
model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
mean, std = (255 * torch.tensor(model.pretrained_cfg[name]).view(3, 1, 1) for name in ("mean", "std"))
model = fuse(model).to(memory_format=torch.channels_last)  # folds BatchNorm into the convolutions


def decode_image(path):
    with Image.open(path) as image:
        image.draft("RGB", image_size)
        return np.asarray(image.convert("RGB").resize(image_size, Image.Resampling.BILINEAR))


def extract_features(split):
    """Decode all images first, because concurrent loader workers would compete with the network for cores."""
    paths, labels = zip(*ImageFolder(f"{photo_directory}/{split}").samples, strict=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        images = torch.from_numpy(np.stack(list(pool.map(decode_image, paths)))).permute(0, 3, 1, 2)
    with torch.inference_mode():
        batches = [model((batch - mean) / std) for batch in images.split(BATCH_SIZE)]
    return torch.cat(batches), torch.tensor(labels)


(x, y), (validation_x, validation_y) = extract_features("train"), extract_features("validation")
torch.manual_seed(0)
head = torch.nn.Linear(x.shape[1], int(y.max()) + 1)
optimizer = torch.optim.LBFGS(head.parameters(), max_iter=60, line_search_fn="strong_wolfe")


def compute_loss():
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(head(x), y, label_smoothing=0.1) + 3e-3 / 2 * head.weight.square().sum()
    loss.backward()
    return loss


optimizer.step(compute_loss)
print(json.dumps({"validation": {"accuracy": (head(validation_x).argmax(1) == validation_y).float().mean().item()}}))
