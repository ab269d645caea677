import sys
from types import SimpleNamespace

import numpy as np
import pytest

import jaxdigits as jd
from jaxdigits import benchmark

CNN = jd.recipe("mnist-cnn-aug", model=(jd.Conv(2), jd.Pool()), usual_shape=(6, 6, 1), usual_classes=3, batch_size=8)
FROZEN = jd.recipe("photos-transfer", backbone="absent/resnet18", usual_shape=(8, 8, 3), usual_classes=3, batch_size=4)
HEAD_FLOPS = 2 * 512 * 3


@pytest.fixture
def simulation(monkeypatch):
    """Replace the runner and the clock: a step takes 2 ms, except for a slow first step and a stall at step 200."""
    simulation = SimpleNamespace(seconds=0.0, learner=None)

    class SimulatedRunner:
        def __init__(self, learner, mesh, examples):
            simulation.learner, self.step, self.compile_seconds = learner, 0, 7.0

        def round_up_step(self, step):
            return step

        def run_steps(self, until):
            simulation.seconds += {0: 0.5, 200: 1.002}.get(self.step, 0.002)
            self.step += 1

    monkeypatch.setattr(benchmark, "StepRunner", SimulatedRunner)
    monkeypatch.setattr(benchmark, "time", SimpleNamespace(perf_counter=lambda: simulation.seconds))
    monkeypatch.setattr(benchmark, "_measure_peak_flops", lambda device, precision: 1e9)
    return simulation


def count_flops_per_example(timing):
    return timing.flops_per_second / timing.examples_per_second


def test_bench_ignores_warmup_and_one_slow_round(simulation):
    timing = jd.bench(CNN, seconds=0.6, devices=1)
    assert timing.rounds == pytest.approx((2, 12, 2))  # of 100 steps each
    assert (timing.ms_per_step, timing.examples_per_second, timing.compile_seconds) == pytest.approx((2, 4000, 7))


def test_bench_disables_augmentation(simulation):
    jd.bench(CNN, seconds=0.01, devices=1)
    assert CNN.augment and not simulation.learner.recipe.augment


def test_bench_counts_three_matmuls_per_layer_but_two_for_first(simulation):
    conv_flops, dense_flops = 2 * 4 * 4 * 9 * 2, 2 * 8 * 3
    timing = jd.bench(CNN, seconds=0.01, devices=1)
    assert count_flops_per_example(timing) == pytest.approx(2 * conv_flops + 3 * dense_flops)


def test_bench_counts_one_pass_through_frozen_backbone_with_augmentation(simulation):
    timing = jd.bench(FROZEN, seconds=0.01, devices=1, augment={"shift": 0.1})
    assert simulation.learner.model.input_shape == (8, 8, 3)
    assert count_flops_per_example(timing) == pytest.approx(jd.summary(FROZEN).flops + HEAD_FLOPS)


@pytest.fixture
def runners(monkeypatch):
    """The real runners that `bench` builds, each with its learner and examples."""
    runners, runner_class = [], benchmark.StepRunner

    def build_runner(learner, mesh, examples):
        runners.append((runner_class(learner, mesh, examples), learner, examples))
        return runners[-1][0]

    monkeypatch.setattr(benchmark, "StepRunner", build_runner)
    return runners


def test_bench_reports_setup_and_writes_trace(tmp_path):
    timing = jd.bench(CNN, seconds=0.01, devices=2, platform="cpu", trace=tmp_path)
    assert (timing.devices, timing.batch_size, timing.parameters) == (2, 8, 9 * 2 + 2 + 8 * 3 + 3)
    assert 0 < timing.flops_per_second < timing.peak_flops_per_second
    assert list(tmp_path.rglob("*.xplane.pb"))


@pytest.mark.parametrize(
    ("name", "feature_count", "target_dtype"), [("points-mlp", 2, np.int32), ("sine-mlp", 1, np.float32)]
)
def test_bench_trains_on_synthetic_table(runners, name, feature_count, target_dtype):
    jd.bench(name, seconds=0.01, devices=1)
    ((runner, _, examples),) = runners
    assert (examples.x.shape[1:], examples.x.dtype, examples.y.dtype) == ((feature_count,), np.float32, target_dtype)
    assert runner.step > 3 and 0 < runner.read_totals(runner.carry.totals)["loss"] < np.inf


def test_bench_times_only_head_of_frozen_backbone(runners, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    timing = jd.bench(FROZEN, seconds=0.01, devices=1)
    assert [learner.model.input_shape for _, learner, _ in runners] == [(512,)]
    assert count_flops_per_example(timing) == pytest.approx(2 * HEAD_FLOPS)


@pytest.mark.parametrize("augment", [{"cutmix": 1}, {"color_jitter": 0.1}])
def test_bench_rejects_image_augmentation_on_table(augment):
    with pytest.raises(jd.UserError, match="needs images"):
        jd.bench("points-mlp", augment=augment, devices=1)
