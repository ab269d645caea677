"""The documentation pages, and a directory with a small synthetic version of each file that their examples name."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageOps
from safetensors.numpy import save_file

import jaxdigits as jd
from tests.docs.pages import PAGES
from tests.support.synthetic_resnets import make_resnet_tensors


@pytest.fixture(params=PAGES, ids=lambda page: page.name)
def page(request):
    return request.param


@pytest.fixture(scope="session")
def example_data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("example_data")
    digits = jd.load_data("mnist-sample").splits["train"]
    indices = np.stack([np.flatnonzero(digits.y == digit)[:12] for digit in range(10)], axis=1).ravel()
    x, y = digits.x[indices], digits.y[indices]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        write_digits(x, y)
        write_houses()
        write_images(x)
        write_resnets()
    return directory


def write_digits(x, y):
    for name in ("mnist", "mnist-sample"):  # a directory takes precedence over the named data set
        Path(name).mkdir()
        np.savez(f"{name}/digits.npz", x_train=x[:100], y_train=y[:100], x_test=x[100:], y_test=y[100:])
    np.savez("arrays.npz", a=x, b=y)
    table = pd.DataFrame(x.reshape(len(x), -1)).add_prefix("pixel")
    table.assign(label=y)[:100].to_csv("train.csv", index=False)
    table.assign(label=y)[20:].to_csv("more.csv", index=False)
    table[100:].to_csv("test.csv", index=False)
    pd.DataFrame({"ImageId": range(1, 21), "Label": 0}).to_csv("sample_submission.csv", index=False)
    Path("digit-recognizer").mkdir()
    for name in ("train.csv", "test.csv", "sample_submission.csv"):
        shutil.copy(name, "digit-recognizer")


def write_houses():
    area = np.random.default_rng(0).uniform(40, 200, 40)
    houses = pd.DataFrame({"id": range(40), "area": area, "rooms": area // 30, "price": 2500.5 * area})
    houses.to_csv("houses.csv", index=False)
    houses.drop(columns="price").to_csv("new_houses.csv", index=False)


def write_images(digits):
    def save_image(image, path):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        image.save(path)

    rng = np.random.default_rng(0)
    for index in range(10):
        scan = ImageOps.invert(Image.fromarray(digits[index, ..., 0])).resize((84, 84))
        for path in ("scan.png", f"scans/{index}/a.png", f"more_scans/{index}.png"):
            save_image(scan, path)
        for directory in ("photos/cat", "photos/dog", "new_photos"):
            pixels = rng.integers(0, 256, (40, 50 + index, 3), dtype="u1")
            save_image(Image.fromarray(pixels), f"{directory}/{index}.jpg")


def write_resnets():
    """Write ResNets of one block. A directory takes precedence over the hub's model of that name."""
    for architecture in ("resnet18", "resnet50"):
        directory = Path(f"timm/{architecture}.a1_in1k")
        directory.mkdir(parents=True)
        save_file(make_resnet_tensors((1,), bottleneck=architecture == "resnet50"), directory / "model.safetensors")
