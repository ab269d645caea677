"""jaxdigits, through its public API."""

import itertools

import jax
import numpy as np

import jaxdigits as jd
from frameworks.flax_runner import build_network
from frameworks.timing import ROUND_SECONDS, Benchmark, make_call_benchmark
from frameworks.workload import generate_images


def benchmark_steps(recipe, *, augment=False, custom_module=False, precision="float32"):
    config = _decode_recipe(recipe).replace(precision=precision)
    config = config.replace(model=build_network(recipe)) if custom_module else config

    def run_bench():
        return jd.bench(config, seconds=ROUND_SECONDS, rounds=1, augment=config.augment if augment else None)

    timing = run_bench()
    metadata = {
        "parameters": timing.parameters,
        "compile_seconds": timing.compile_seconds,
        "device": _get_device_name(),
        "method": f"{timing.lowering}, devices={timing.devices}",
    }
    return Benchmark(lambda: {"ms": run_bench().ms_per_step}, metadata)


def benchmark_prediction(recipe, count, *, precision="float32"):
    x, train_count = generate_images(recipe, count), 4 * recipe["batch_size"]
    data = jd.Dataset(x[:train_count], np.arange(train_count) % recipe["usual_classes"])
    run = jd.fit(_decode_recipe(recipe), data, steps=1, validation=0, augment=None, precision=precision, progress=False)
    return make_call_benchmark(
        lambda: jd.predict(run, x), parameters=jd.summary(run).parameters, device=_get_device_name()
    )


def benchmark_time_to_accuracy(data):
    dataset, seeds = jd.load_data(data), itertools.count()

    def train(seed):
        run = jd.fit("mnist-fast", dataset, seed=seed, progress=False)
        return {"ms": 1e3 * run.seconds["train"], "accuracy": run.test.accuracy}

    train(0)
    return Benchmark(lambda: train(next(seeds)), {"device": _get_device_name()})


def _decode_recipe(settings):
    return jd.Recipe().replace(settings)


def _get_device_name():
    return jax.devices()[0].device_kind
