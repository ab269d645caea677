"""Synthetic files and runs of any size for `api_scaling.py`. Each is written once, to the working directory."""

import functools
import gzip
import io
import shutil
import struct
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import jaxdigits as jd

ONE_EPOCH = {"epochs": 1, "progress": False}


def cache_on_disk(suffix=""):
    """Turn `write(path, *sizes)` into a function of `sizes` that writes the path if it is missing, and returns it."""

    def decorate(write):
        @functools.wraps(write)
        def get_path(*sizes):
            path = Path("-".join([write.__name__, *map(str, sizes)]) + suffix)
            if not path.exists():
                write(path, *sizes)
            return path

        return get_path

    return decorate


def make_digits(row_count):
    sample = jd.load_data("mnist-sample").splits["train"]
    return np.resize(sample.x, (row_count, 28, 28)), np.resize(sample.y, row_count).astype(np.uint8)


def make_dataframe(row_count, column_count, class_count=3):
    values = np.random.default_rng(0).normal(size=(row_count, column_count)).round(4)
    return pd.DataFrame(values).add_prefix("f").assign(label=[f"c{row % class_count}" for row in range(row_count)])


@cache_on_disk(".csv")
def write_pixel_csv(path, row_count, first_column="label"):
    x, y = make_digits(1000)
    lines = [",".join(map(str, image.ravel().tolist())) for image in x]
    with path.open("w") as file:
        print(first_column, *(f"pixel{index}" for index in range(784)), sep=",", file=file)
        for row in range(row_count):
            file.write(f"{row if first_column == 'id' else y[row % 1000]},{lines[row % 1000]}\n")


@cache_on_disk(".csv.gz")
def write_gzipped_csv(path, row_count):
    with write_pixel_csv(row_count).open("rb") as source, gzip.open(path, "wb", compresslevel=1) as destination:
        shutil.copyfileobj(source, destination)


@cache_on_disk(".csv")
def write_table_csv(path, row_count, column_count, class_count=3):
    """Rows repeat after 20,000, because pandas writes slowly."""
    header, _, body = (
        make_dataframe(min(row_count, 20_000), column_count, class_count).to_csv(index=False).partition("\n")
    )
    path.write_text(f"{header}\n{body * max(1, row_count // 20_000)}")


@cache_on_disk(".parquet")
def write_parquet(path, row_count, column_count):
    make_dataframe(row_count, column_count).to_parquet(path)


@cache_on_disk()
def write_idx(path, row_count):
    path.mkdir()
    for name, values in zip(("images-idx3-ubyte", "labels-idx1-ubyte"), make_digits(row_count), strict=True):
        (path / name).write_bytes(struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape) + values.data)


@cache_on_disk(".npz")
def write_npz(path, row_count):
    x, y = make_digits(row_count)
    np.savez(path, x=x, y=y)


@cache_on_disk()
def write_npy_files(path, file_count):
    path.mkdir()
    for index in range(file_count):
        np.save(path / f"part{index}.npy", np.zeros((10, 28, 28), np.uint8))


@cache_on_disk()
def write_images(path, file_count, class_count=10, side=56, is_inverted=False):
    """Write digits as JPEG files, with a subdirectory for each class."""
    encoded = [io.BytesIO() for _ in range(min(file_count, 1000))]
    for image, file in zip(make_digits(len(encoded))[0], encoded, strict=True):
        Image.fromarray(255 - image if is_inverted else image).resize((side, side)).save(file, "JPEG")
    for index in range(file_count):
        (directory := path / str(index % class_count)).mkdir(parents=True, exist_ok=True)
        (directory / f"{index}.jpg").write_bytes(encoded[index % len(encoded)].getvalue())


def write_handwriting(file_count, megapixels=0.01):
    return write_images(file_count, 10, round(1e3 * megapixels**0.5), True)


@cache_on_disk(".zip")
def write_zipped_images(path, file_count):
    shutil.make_archive(path.stem, "zip", write_images(file_count))


@cache_on_disk(".csv")
def write_sample_submission(path, row_count):
    path.write_text("id,label\n" + "".join(f"{row},0\n" for row in range(row_count)))


def make_predictions(row_count):
    outputs = np.random.default_rng(0).dirichlet(np.ones(10), row_count).astype(np.float32)
    return jd.Predictions(
        outputs, tuple(range(10)), np.array([f"test/{row}.jpg" for row in reversed(range(row_count))])
    )


def make_deep_recipe(layer_count):
    return jd.recipe("points-mlp", model=(jd.Dense(16),) * layer_count)


@cache_on_disk()
def write_digit_run(path, row_count=6000):
    jd.fit("mnist-linear", write_idx(row_count), out=path, **ONE_EPOCH)


@cache_on_disk()
def write_many_class_run(path, class_count):
    jd.fit("points-mlp", write_table_csv(20_000, 2, class_count), batch_size=500, out=path, **ONE_EPOCH)


@cache_on_disk()
def write_long_run(path, epochs):
    jd.fit("points-mlp", write_table_csv(200, 2), epochs=epochs, out=path, progress=False)


@cache_on_disk()
def write_deep_run(path, layer_count):
    jd.fit(make_deep_recipe(layer_count), write_table_csv(200, 2), out=path, **ONE_EPOCH)


@cache_on_disk()
def write_study(path, seed_count):
    jd.repeat("points-mlp", write_table_csv(2000, 2), seed_count, out=path, **ONE_EPOCH)


def make_learning_rate_grid(count):
    return {"optimizer.learning_rate": np.geomspace(1e-3, 0.3, count)}


@cache_on_disk()
def write_sweep(path, configuration_count):
    jd.sweep(
        "points-mlp", write_table_csv(2000, 2), make_learning_rate_grid(configuration_count), out=path, **ONE_EPOCH
    )
