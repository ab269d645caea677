"""Count the kernels and the bytes written in one training step, as XLA's GPU compiler produces it. Needs no GPU.

    pip install 'jax[cuda13]'
    python experiments/benchmarks/gpu_compiler.py [CASE ...] [--verbose]

Nothing runs and autotuning is off, so the figures rank designs and are not timings. The exit status is 1 if a case
exceeds its limits, has a scatter, or has a loop whose trip count the compiler does not know.
"""

import argparse
import math
import os
import re
import sys
from typing import NamedTuple

os.environ.update(JAX_PLATFORMS="cpu", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")

import jax
import numpy as np
from jax.experimental import topologies

import jaxdigits as jd
from jaxdigits.core.compiled_steps import CompiledSteps, StepInputs
from jaxdigits.core.data_spec import make_default_spec
from jaxdigits.distributed.sharding import make_abstract_arrays, make_mesh

TRIP_COUNT = 16
EXAMPLE_COUNT = 4096
GPU_FIELDS = [
    "core_count",
    "shared_memory_per_core",
    "shared_memory_per_block_optin",
    "threads_per_core_limit",
    "memory_bandwidth",
    "l2_cache_size",
]
GPUS = {  # the compute capability, then GPU_FIELDS
    "h100": ("major: 9 feature_extension: ACCELERATED_FEATURES", 132, 233472, 232448, 2048, 3352 * 10**9, 50 << 20),
    "t4": ("major: 7 minor: 5", 40, 65536, 65536, 1024, 320 * 10**9, 4 << 20),
}
COMMON_FIELDS = {
    "fpus_per_core": 128,
    "shared_memory_per_block": 49152,
    "threads_per_warp": 32,
    **dict.fromkeys(["threads_per_block_limit", "thread_dim_limit_x", "thread_dim_limit_y"], 1024),
    "thread_dim_limit_z": 64,
    "block_dim_limit_x": 2**31 - 1,
    **dict.fromkeys(["block_dim_limit_y", "block_dim_limit_z"], 65535),
    **dict.fromkeys(["registers_per_core_limit", "registers_per_block_limit"], 65536),
    "clock_rate_ghz": 1.7,
    "device_memory_size": 16 << 30,
    **dict.fromkeys(["driver_version", "runtime_version", "compile_time_toolkit_version"], '"13.0.0"'),
    "dnn_version": '"9.30.0"',
}
FREE_OPCODES = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast")


class Case(NamedTuple):
    recipe: str
    precision: str
    gpu: str
    loop: str  # "fit" for the loop of `fit`, or "scan" for `Learner.step` under `lax.scan`
    max_kernels: float
    max_megabytes: float


CASES = {
    f"{case.recipe}/{case.precision}/{case.gpu}/{case.loop}": case
    for case in [
        Case("mnist-cnn", "float32", "h100", "fit", 46, 62),
        Case("mnist-cnn-bn", "float32", "h100", "fit", 80, 72),
        Case("cats-dogs", "bfloat16", "h100", "fit", math.inf, 300),
        Case("cats-dogs", "bfloat16", "h100", "scan", math.inf, 300),
        Case("cats-dogs", "float16", "t4", "fit", math.inf, 330),
        Case("cats-dogs", "float16", "t4", "scan", math.inf, 330),
    ]
}


def make_virtual_mesh(gpu):
    capability, *values = GPUS[gpu]
    fields = COMMON_FIELDS | dict(zip(GPU_FIELDS, values, strict=True)) | {"name": f'"{gpu}"'}
    info = " ".join(f"{name}: {value}" for name, value in fields.items())
    config = (
        f'platform_name: "CUDA" device_description_str: "{gpu}" dnn_version_info {{ major: 9 minor: 30 }} '
        f"gpu_device_info {{ cuda_compute_capability {{ {capability} }} {info} }}"
    )
    jax.devices()  # loads the CUDA plugin
    return make_mesh(topologies.get_topology_desc(gpu, "cuda", target_config=config, topology="1x1x1").devices)


def lower_loop(case):
    recipe, mesh = jd.recipe(case.recipe, precision=case.precision, augment=None), make_virtual_mesh(case.gpu)
    learner = jd.Learner(recipe, make_default_spec(recipe, EXAMPLE_COUNT), platform="gpu")
    state, struct = jax.eval_shape(learner.init, jax.random.key(0)), jax.ShapeDtypeStruct
    step_shape = TRIP_COUNT, recipe.batch_size
    if case.loop == "scan":
        batches = jd.Batch(struct((*step_shape, *recipe.usual_shape), "u1"), struct(step_shape, "i4"))
        scan = jax.jit(lambda state, batches: jax.lax.scan(learner.step, state, batches), donate_argnums=0)
        return scan.lower(*make_abstract_arrays((state, batches), mesh))
    data = jd.Batch(struct((EXAMPLE_COUNT, math.prod(recipe.usual_shape)), "u1"), struct((EXAMPLE_COUNT,), "i4"))
    totals = dict.fromkeys(learner.metric_names, np.float32(0))
    inputs = StepInputs(totals, data, struct((4 * TRIP_COUNT, recipe.batch_size), "i4"), struct((2,), "i4"))
    return CompiledSteps(learner, mesh).train.lower(TRIP_COUNT, *make_abstract_arrays((state, inputs), mesh))


def list_kernels(hlo):
    """Return the name, output type and source operation of each instruction that launches work in a loop body."""
    kernels = []
    for body in re.findall(r"body=%([\w.-]+)", hlo):
        for line in hlo.partition(f"\n%{body} ")[2].partition("\n}")[0].splitlines()[1:]:
            name, output_type, opcode = re.match(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\(", line).groups()
            if opcode not in FREE_OPCODES:
                source = re.search(r'op_name="(.*?)"', line)
                kernels.append((name, re.sub(r"{.*?}", "", output_type), source[1][-70:] if source else ""))
    return kernels


def count_bytes(output_type):
    arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", output_type)
    return sum(int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape))) for bits, shape in arrays)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"a prefix of: {', '.join(CASES)}")
    parser.add_argument("--verbose", action="store_true", help="list each kernel")
    arguments, has_failed = parser.parse_args(), False
    print("| Case | Kernels | MB written | Scatter | Known trip count | Within limits |\n" + "| --- " * 6 + "|")
    for name, case in CASES.items():
        if not name.startswith(tuple(arguments.cases) or ""):
            continue
        hlo = lower_loop(case).compile({"xla_gpu_autotune_level": 0}).as_text()
        kernels = list_kernels(hlo)
        megabytes = sum(count_bytes(output_type) for _, output_type, _ in kernels) / 1e6
        has_scatter, is_static = "scatter(" in hlo, hlo.count('"known_trip_count"') == hlo.count(" while(") > 0
        passes = len(kernels) <= case.max_kernels and megabytes <= case.max_megabytes and is_static and not has_scatter
        has_failed |= not passes
        print(f"| {name} | {len(kernels)} | {megabytes:.0f} | {has_scatter} | {is_static} | {passes} |", flush=True)
        for kernel in kernels if arguments.verbose else ():
            print(f"{count_bytes(kernel[1]) / 1e6:7.2f}", *kernel)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
