import signal
from unittest import mock

import pytest

import jaxdigits as jd
from jaxdigits.training.step_runner import StepRunner


def test_trials_share_compilation_across_seeds_learning_rates_and_folds(recipe, dataset):
    compiled_steps, launch_steps = set(), StepRunner.launch_steps

    def record_compiled_steps(runner, until):
        compiled_steps.add(runner._steps)
        return launch_steps(runner, until)

    space = {"optimizer.learning_rate": [0.1, 0.3]}
    with mock.patch.object(StepRunner, "launch_steps", record_compiled_steps):
        study = jd.sweep(recipe, dataset, space, folds=3, seeds=2, devices=1, progress=False)
    assert len({run.problem.example_count for run in study.runs}) == 2
    assert (len(study.members), len(study.runs), len(compiled_steps)) == (12, 6, 1)


def test_interrupt_saves_running_trials_for_resume(seed_study, recipe, dataset, options, tmp_path):
    launch_steps, paused = StepRunner.launch_steps, []

    def run_until_step_7(runner, until):
        if runner.step == 7 and runner not in paused:
            paused.append(runner)
            if len(paused) == 2:
                signal.raise_signal(signal.SIGINT)
        return launch_steps(runner, min(until, 7))

    with mock.patch.object(StepRunner, "launch_steps", run_until_step_7), pytest.raises(KeyboardInterrupt):
        jd.repeat(recipe, dataset, 3, out=tmp_path, **options)
    with pytest.raises(jd.UserError, match="unfinished"):
        jd.load(tmp_path)
    resumed = jd.repeat(recipe, dataset, 3, out=tmp_path, resume=True, **options)
    assert [run.resumed_from_step for run in resumed.runs] == [7, 7, 0]
    assert resumed.members == seed_study.members
