"""Oversized input is rejected from its metadata, in a process whose memory limit is too low to load it.

As a script, this is that process: it runs the case that each line of stdin names, and prints the result as JSON.
"""

import gzip
import io
import json
import os
import re
import struct
import subprocess
import sys
import traceback
import zipfile
import zlib
from functools import partial
from pathlib import Path
from subprocess import PIPE

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import jaxdigits as jd
from jaxdigits.utils import resource_limits

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="requires Linux's RLIMIT_DATA")

MEMORY_LIMIT = 2 * 10**9
# The limits must precede the imports. Thread stacks count against RLIMIT_DATA, and libraries start one for each core.
LAUNCHER = f"""
import os, resource, runpy
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
resource.setrlimit(resource.RLIMIT_DATA, ({MEMORY_LIMIT}, {MEMORY_LIMIT}))
runpy.run_path({__file__!r}, run_name="__main__")
"""
DIGITS = jd.Dataset(np.zeros((40, 28, 28), np.uint8), np.arange(40) % 2)
MANY_CLASSES = jd.Dataset(np.ones((10**5, 2)), np.arange(10**5) // 10)
LARGE_GRID = dict.fromkeys(["epochs", "steps", "patience"], range(1, 1000))


def fit(recipe, data=DIGITS, **settings):
    jd.fit(recipe, data, progress=False, **settings)


# For each file that `write_inputs` writes, the pattern of the error message.
FILE_ERRORS = {
    "header-ubyte": "does not contain the 4294967295x",
    "header-ubyte.gz": "does not contain the 4294967295x",
    "header.npy": "header.npy: it is corrupt",
    "header.npz": "header.npz: it is corrupt",
    "bomb.csv.gz": "decompresses to more than 256 MiB",
    "bomb.zip": "decompresses to more than 256 MiB",
    "bzip2.zip": "unsupported compression method",
    "nested/train.zip": "is nested in 3 other archives",
    "long.csv": "Reading long.csv needs at least 6.0 GB of memory, and the limit is 2.0 GB",
    "nulls.parquet": "Reading nulls.parquet needs at least",
}
# For each case, the call and the pattern of its error message.
CASES = {name: (partial(jd.load_data, name), pattern) for name, pattern in FILE_ERRORS.items()} | {
    "inspect_data: pixel count": (lambda: jd.inspect_data(jd.load_data("huge.png")), "huge.png.*exceeds limit"),
    "decode: size": (
        lambda: jd.load_data("photos").splits["all"].x.decode((50_000, 50_000)),
        "Decoding 2 images to 50000x50000 needs",
    ),
    "fit: image_size": (
        lambda: fit("cats-dogs", "photos", image_size=(5000, 5000)),
        "A batch of cats-dogs needs.*image_size",
    ),
    "fit: batch_size": (
        lambda: fit("mnist-cnn", batch_size=10**9),
        "A batch of mnist-cnn needs.*batch_size.*1000000000",
    ),
    "fit: activations": (lambda: fit("mnist-mlp", model=[jd.Dense(10**12)]), "A batch of mnist-mlp needs.*narrower"),
    "fit: weights": (lambda: fit("mnist-mlp", model=[jd.Dense(50_000)] * 2), "Holding the weights needs.*narrower"),
    "fit: executable": (
        lambda: fit("mnist-mlp", model=[jd.Dense(10_000)], batch_size=100_000),
        "One step needs.*batch_size",
    ),
    "fit: validation outputs": (lambda: fit("points-mlp", MANY_CLASSES, validation=0.5), "Evaluating 50,000 rows"),
    "bench: batch_size": (lambda: jd.bench("mnist-cnn", batch_size=10**9), "A batch of mnist-cnn needs"),
    "repeat: seeds": (lambda: jd.repeat("mnist-linear", DIGITS, 10**9), "10,000"),
    "sweep: grid": (lambda: jd.sweep("mnist-linear", DIGITS, LARGE_GRID), "trials"),
}


def run_case(name):
    """Return the case's `UserError` message, or else an empty one, and this process's peak resident bytes so far."""
    (call, _), message = CASES[name], ""
    try:
        call()
    except jd.UserError as error:
        message = str(error)
    except Exception:  # the other cases must still run
        traceback.print_exc()
    return message, 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def write_inputs(directory):
    idx_header = struct.pack(">4I", 0x803, *[2**32 - 1] * 3)
    (directory / "header-ubyte").write_bytes(idx_header)
    (directory / "header-ubyte.gz").write_bytes(gzip.compress(idx_header))
    with (directory / "header.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "u1", "fortran_order": False, "shape": (10**12, 784)})
    with zipfile.ZipFile(directory / "header.npz", "w") as archive:
        archive.write(directory / "header.npy", "x.npy")

    (directory / "bomb.csv.gz").write_bytes(gzip.compress(bytes(1 << 20)) * 30_000)
    with zipfile.ZipFile(directory / "bomb.zip", "w") as archive:
        for name in ("a.png", "b.png"):
            archive.writestr(name, "")
            archive.getinfo(name).file_size = 10**12
    with zipfile.ZipFile(directory / "bzip2.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a.csv", "a\n1\n")
    name, content = "train.csv", b"a\n1\n"
    for _ in range(6):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            archive.writestr(name, content)
        name, content = "train.zip", buffer.getvalue()
    (directory / "nested").mkdir()
    (directory / "nested" / name).write_bytes(content)

    with (directory / "long.csv").open("wb") as file:
        file.truncate(3 * 10**9)  # sparse, so it takes no disk space
    nulls = pa.table(dict.fromkeys(map(str, range(100)), pa.nulls(6 * 10**6)))
    pq.write_table(nulls, directory / "nulls.parquet")

    for label in "ab":
        (directory / "photos" / label).mkdir(parents=True)
        Image.new("L", (4, 4)).save(directory / "photos" / label / "1.png")
    png = (directory / "photos" / "a" / "1.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 40_000, 40_000) + png[24:29]
    (directory / "huge.png").write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])


@pytest.fixture(scope="module")
def limited_process(tmp_path_factory):
    """One process for all cases, because its imports take longer than they do."""
    write_inputs(directory := tmp_path_factory.mktemp("limits"))
    variables = {"JAX_NUM_CPU_DEVICES": "1", "JAX_PLATFORMS": "cpu", "JAXDIGITS_CACHE": str(directory / "cache")}
    with subprocess.Popen(
        [sys.executable, "-c", LAUNCHER], cwd=directory, env=os.environ | variables, stdin=PIPE, stdout=PIPE, text=True
    ) as process:
        yield process


@pytest.mark.parametrize("name", CASES)
def test_oversized_input_is_rejected_within_half_of_memory_limit(name, limited_process):
    print(name, file=limited_process.stdin, flush=True)
    message, peak_bytes = json.loads(limited_process.stdout.readline())
    assert re.search(CASES[name][1], message, re.DOTALL), message
    assert peak_bytes < MEMORY_LIMIT / 2


def test_get_memory_limit_respects_cgroup(tmp_path, monkeypatch):
    monkeypatch.setattr(resource_limits, "_CGROUP_MEMORY_LIMIT", tmp_path / "memory.max")
    (tmp_path / "memory.max").write_text("max\n")
    assert resource_limits.get_memory_limit() > 10**8
    (tmp_path / "memory.max").write_text(f"{10**8}\n")
    assert resource_limits.get_memory_limit() == 10**8


def test_require_disk_space_checks_directory_that_does_not_exist(tmp_path):
    resource_limits.require_disk_space(1, tmp_path / "a" / "b", "Extracting", "")
    with pytest.raises(jd.UserError, match=r"Extracting needs 1,000,000,000.0 GB in .*b: .* GB is free. Move it."):
        resource_limits.require_disk_space(10**18, tmp_path / "a" / "b", "Extracting", "Move it.")


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(run_case(line.strip())), flush=True)
