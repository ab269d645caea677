"""Exports a run, then verifies and times both exported predictors on the whole test split.

python experiments/benchmarks/export_latency.py RUN [DATA]    # DATA defaults to mnist
"""

import runpy
import sys
import tempfile
import time
from functools import partial

import numpy as np

import jaxdigits as jd
from jaxdigits.core.data_spec import encode_split
from jaxdigits.inference.api import select_split

run = jd.load(sys.argv[1])
split_name, split = select_split(jd.load_data(sys.argv[2] if sys.argv[2:] else "mnist"), labeled=True)
x, y, _ = encode_split(split, run.problem.inputs, run.problem.build_task(run.recipe))

with tempfile.TemporaryDirectory() as directory:
    start_time = time.perf_counter()
    predict = runpy.run_path(jd.export(run, directory) / "predict.py")["predict"]
    print(
        f"{run.recipe.name}: exported in {time.perf_counter() - start_time:.1f} s; {len(x):,} examples ({split_name})"
    )
    predictors = {
        "jd.predict": lambda x: jd.predict(run, x).probabilities,
        "ONNX Runtime": predict,
        "StableHLO": partial(predict, stablehlo=True),
    }
    expected = None
    for title, predictor in predictors.items():
        actual, seconds = predictor(x), []
        expected = actual if expected is None else expected
        for _ in range(3):
            start_time = time.perf_counter()
            predictor(x)
            seconds.append(time.perf_counter() - start_time)
        print(
            f"{title:13} accuracy {(actual.argmax(1) == y).mean():.2%}, "
            f"{(actual.argmax(1) != expected.argmax(1)).sum()} different labels, "
            f"max difference {abs(actual - expected).max():.1e}, {len(x) / np.median(seconds):,.0f} examples/s"
        )
