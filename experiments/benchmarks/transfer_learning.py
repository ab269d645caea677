"""Compares the pretrained ResNets with timm's, and `photos-transfer` with the same job in PyTorch.

python experiments/benchmarks/transfer_learning.py logits PHOTOS    # a directory with train/ and validation/
python experiments/benchmarks/transfer_learning.py race PHOTOS [--rounds N]
python experiments/benchmarks/transfer_learning.py seeds PHOTOS
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jaxdigits as jd


def compare_logits(options):
    """Print the maximum difference from timm's logits, over 16 photos."""
    import jax
    import numpy as np
    import timm
    import torch

    pixels = jd.load_data(options.photos).splits["validation"].x[::63][:16].decode((224, 224), 3)
    x = np.float32((pixels / 255 - timm.data.IMAGENET_DEFAULT_MEAN) / timm.data.IMAGENET_DEFAULT_STD)
    for name in ("timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"):
        with torch.inference_mode():
            expected = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()(torch.tensor(x).permute(0, 3, 1, 2))
        module, variables = jd.pretrained(name)
        for lowering in ("native", "tuned"):
            actual = jax.jit(module.clone(lowering=lowering).apply)(variables, x)
            print(f"{name}, {lowering}: {abs(np.asarray(actual) - expected.numpy()).max():.1e}")


def compare_wall_time(options):
    """Time whole processes, interleaved, with empty image and compilation caches."""
    jd.pretrained()  # excludes the download from the timing
    with tempfile.TemporaryDirectory() as directory:
        cache = Path(directory, "cache")
        train_arguments = ["jaxdigits", "train", "photos-transfer", "--data", options.photos, "--json"]
        train_arguments += ["--out", f"{directory}/run", "--overwrite"]
        commands = {
            "jaxdigits": train_arguments,
            "PyTorch": ["experiments.benchmarks.frameworks.torch_transfer", options.photos],
        }
        for name in list(commands) * options.rounds:
            shutil.rmtree(cache, ignore_errors=True)
            start_time, environment = time.perf_counter(), os.environ | {"JAXDIGITS_CACHE": str(cache)}
            result = subprocess.run(
                [sys.executable, "-m", *commands[name]], env=environment, capture_output=True, check=True
            )
            accuracy = json.loads(result.stdout)["validation"]["accuracy"]
            print(f"{name}: {time.perf_counter() - start_time:.1f} s, {accuracy:.1%}", flush=True)


def repeat_over_seeds(options):
    print(jd.repeat("photos-transfer", options.photos, seeds=5))


if __name__ == "__main__":
    suites = {"logits": compare_logits, "race": compare_wall_time, "seeds": repeat_over_seeds}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=suites)
    parser.add_argument("photos")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    suites[options.suite](options)
