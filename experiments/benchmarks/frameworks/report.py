"""Writing the results of all suites as one JSON file, one Markdown page and one chart."""

import json
import platform
import re
from pathlib import Path
from statistics import geometric_mean, mean, median

import psutil
from matplotlib.figure import Figure

JAXDIGITS = "jaxdigits"
CNNS = ("mnist-cnn", "mnist-cnn-bn", "kannada-cnn", "mnist-wide-cnn", "cats-dogs")
TITLES = {
    "steps": "A training step",
    "gpu-steps": "A training step on a GPU",
    "gpu-large": "A training step of a large network on a GPU",
    "untuned": "A training step, on shapes that were not used for tuning",
    "predict": "Predicting decoded images",
    "race": "Time to 99% accuracy on MNIST",
    "augment": "A training step with augmentation",
    "own-module": "A training step of a custom Flax module",
}


def _is_float32_baseline(name):
    return not name.startswith(JAXDIGITS) and not name.endswith("bf16")


def _is_torch_bfloat16(name):
    return name.startswith("torch") and name.endswith("bf16")


# For each ratio's label: the jaxdigits configuration, and the predicate that selects its baselines.
COMPARISONS = {
    "fastest f32 baseline": (JAXDIGITS, _is_float32_baseline),
    "PyTorch bf16": (JAXDIGITS, _is_torch_bfloat16),
    "PyTorch, both in bf16": (f"{JAXDIGITS}-bf16", _is_torch_bfloat16),
}


def record_case(directory, suite, case, results_by_name):
    """Add one case to results.json in `directory`, replacing any earlier result of that case."""
    path = directory / "results.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    results.setdefault(suite, {})[case] = {"hardware": _describe_hardware(), "contestants": results_by_name}
    directory.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=1) + "\n")


def write_report(directory):
    """Write results.md and results.png, and return the Markdown."""
    results = json.loads((directory / "results.json").read_text())
    suites = {suite: {case: run["contestants"] for case, run in runs.items()} for suite, runs in results.items()}
    legend = "Times are the median (minimum to maximum) of the rounds. A ratio above 1 means that jaxdigits is faster."
    page = (
        "\n\n".join([legend, *(_format_section(suite, suites[suite], runs) for suite, runs in results.items())]) + "\n"
    )
    (directory / "results.md").write_text(page)
    _plot_results(suites).savefig(directory / "results.png", dpi=130)
    return page


def _describe_hardware():
    model = re.search(r"model name\s*: (.*)|$", Path("/proc/cpuinfo").read_text())[1] or platform.machine()
    return f"{model}, {len(psutil.Process().cpu_affinity())} CPUs, {psutil.virtual_memory().total / 2**30:.0f} GiB"


def _get_values(result, key):
    return [measurements[key] for measurements in result["rounds"] if key in measurements]


def _compute_median_ms(result):
    return median(_get_values(result, "ms"))


def _compute_speedup(results_by_name, configuration, is_baseline):
    times = [_compute_median_ms(result) for name, result in results_by_name.items() if is_baseline(name)]
    return (
        min(times) / _compute_median_ms(results_by_name[configuration])
        if times and configuration in results_by_name
        else None
    )


def _format_section(suite, cases, runs):
    parts = [f"## {TITLES[suite]}, in milliseconds", _format_table([_format_times(*item) for item in cases.items()])]
    names, description = (cases, "these networks") if suite == "gpu-steps" else (CNNS, "the five CNNs")
    for label, comparison in COMPARISONS.items():
        ratios = [_compute_speedup(cases.get(name, {}), *comparison) for name in names]
        if all(ratios):
            parts.append(f"Geometric mean over {description}, against {label}: **{geometric_mean(ratios):.2f}**.")
    entries = [
        (case, name, result) for case, results_by_name in cases.items() for name, result in results_by_name.items()
    ]
    versions = {f"{name} {version}" for *_, result in entries for name, version in result["versions"].items()}
    machines = {run["hardware"] for run in runs.values()}
    parts.append(_format_table([_format_details(suite, *entry) for entry in entries]))
    return "\n\n".join([*parts, f"On {'; '.join(sorted(machines))}, with {', '.join(sorted(versions))}."])


def _format_times(case, results_by_name):
    row = {"case": case}
    for name, result in results_by_name.items():
        times = _get_values(result, "ms")
        row[name] = f"{_format_number(median(times))} ({_format_number(min(times))} to {_format_number(max(times))})"
    ratios = {
        f"ratio to {label}": _compute_speedup(results_by_name, *comparison) for label, comparison in COMPARISONS.items()
    }
    if unaugmented := results_by_name.get(f"{JAXDIGITS}-unaugmented"):
        row["augmentation overhead"] = (
            f"{_compute_median_ms(results_by_name[JAXDIGITS]) / _compute_median_ms(unaugmented) - 1:+.1%}"
        )
    return row | {label: f"**{ratio:.2f}**" for label, ratio in ratios.items() if ratio}


def _format_details(suite, case, name, result):
    accuracies = _get_values(result, "accuracy")
    cells = {
        "parameters": ("{:,}", result.get("parameters")),
        "compile, s": ("{:.2f}", result.get("compile_seconds")),
        "cached compile, s": ("{:.2f}", result.get("cached_compile_seconds")),
        # A whole command reports no device, and its worker's memory excludes it.
        "peak host memory, MiB": (
            "{:,.0f}",
            max(_get_values(result, "peak_megabytes")) if "device" in result else None,
        ),
        "mean test accuracy": (f"{{:.3%}} of {len(accuracies)} seeds", mean(accuracies) if accuracies else None),
        "10,000 steps, extrapolated": (
            "{:.1f} min",
            _compute_median_ms(result) * 10_000 / 60_000 if suite == "augment" else None,
        ),
        "device": ("{}", result.get("device")),
        "method": ("{}", result.get("method")),
    }
    formatted = {label: template.format(value) for label, (template, value) in cells.items() if value is not None}
    return {"case": case, "configuration": name} | formatted


def _format_number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _format_table(rows):
    header = list(dict.fromkeys(key for row in sorted(rows, key=len, reverse=True) for key in row))
    header.sort(key=lambda key: key.startswith("ratio"))
    lines = [header, ["---"] * len(header), *([row.get(key, "") for key in header] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _plot_results(suites):
    """Return a figure with a panel for each case and a bar for each configuration."""
    panels = [
        (f"{suite}: {case}", case_results) for suite, cases in suites.items() for case, case_results in cases.items()
    ]
    column_count = min(3, len(panels))
    row_count, bar_count = -(-len(panels) // column_count), max(len(results_by_name) for _, results_by_name in panels)
    figure = Figure((4.4 * column_count, row_count * (0.7 + 0.22 * bar_count) + 0.4), layout="constrained")
    figure.supxlabel("Milliseconds: median and range. Shorter is faster.", fontsize=9)
    for index, (title, results_by_name) in enumerate(panels, 1):
        axes = figure.add_subplot(row_count, column_count, index)
        for name, result in results_by_name.items():
            times, median_ms = _get_values(result, "ms"), _compute_median_ms(result)
            color = "#0072b2" if name.startswith(JAXDIGITS) else "#d5d5d5" if name.endswith("bf16") else "#999999"
            bar = axes.barh(name, median_ms, xerr=[[median_ms - min(times)], [max(times) - median_ms]], color=color)
            axes.bar_label(bar, [_format_number(median_ms)], padding=3, fontsize=8)
        axes.set_title(title, loc="left", fontsize=10)
        axes.set(xticks=[], xmargin=0.2, ylim=(bar_count - 0.4, -0.6))
        axes.tick_params(length=0, labelsize=8)
        axes.spines[:].set_visible(False)
    return figure
