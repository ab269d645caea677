"""Members that train in one program give the results of members that train alone."""

from dataclasses import dataclass

import numpy as np
import pytest

import jaxdigits as jd
from jaxdigits.core.compilation import compute_program_key
from jaxdigits.core.compiled_steps import CompiledSteps

OPTIONS = {"devices": 1, "progress": False}


def assert_same_runs(actual, expected):
    for a, b in zip(actual.runs, expected.runs, strict=True):
        np.testing.assert_allclose(*(run.history.drop(columns="seconds") for run in (a, b)), rtol=1e-4)
        np.testing.assert_allclose(a.validation.outputs, b.validation.outputs, atol=1e-5)


def test_vectorized_seeds_share_one_program_and_save_ordinary_runs(recipe, dataset, seed_study, tmp_path, monkeypatch):
    stack_sizes, train_stacked = [], CompiledSteps._train_stacked

    def record_stack_size(self, trip_count, states, inputs):
        stack_sizes.append(len(states))
        return train_stacked(self, trip_count, states, inputs)

    monkeypatch.setattr(CompiledSteps, "_train_stacked", record_stack_size)
    study = jd.repeat(recipe, dataset, 3, name="stacked", vectorize=4, out=tmp_path, **OPTIONS)
    assert stack_sizes == [3]
    assert_same_runs(study, seed_study)
    assert jd.load(study.runs[1].path).weights_sha256 == study.runs[1].weights_sha256


def test_vectorized_folds_match_separate_folds(recipe, dataset, fold_study):
    assert_same_runs(jd.cross_validate(recipe, dataset, 3, seeds=2, vectorize=3, **OPTIONS), fold_study)


def test_vectorized_members_stop_early_and_diverge_independently(recipe, dataset):
    space = {"optimizer.learning_rate": [1e-3, 5.0, 3e38]}
    stacked, alone = (jd.sweep(recipe, dataset, space, epochs=12, patience=1, vectorize=n, **OPTIONS) for n in (3, 1))
    assert [member.error is None for member in stacked.members] == [True, True, False]
    for a, b in zip(stacked.members, alone.members, strict=True):
        assert a.scores == pytest.approx(b.scores, rel=1e-3)


def test_vectorized_convolutions_match_on_streamed_data(monkeypatch):
    monkeypatch.setenv("JAXDIGITS_RESIDENT_MB", "0")
    data = jd.Dataset(np.random.default_rng(0).integers(256, size=(40, 6, 6, 1), dtype="u1"), np.arange(40) % 2)
    recipe = jd.Recipe(model=(jd.Conv(2), jd.Pool()), optimizer=jd.Optimizer("sgd"), batch_size=8, epochs=2)
    assert_same_runs(*(jd.repeat(recipe, data, 2, vectorize=n, **OPTIONS) for n in (2, 1)))


def test_vectorized_study_resumes_with_finished_and_new_members(recipe, dataset, seed_study, tmp_path):
    jd.repeat(recipe, dataset, 1, out=tmp_path, **OPTIONS)
    assert_same_runs(jd.repeat(recipe, dataset, 3, vectorize=3, out=tmp_path, resume=True, **OPTIONS), seed_study)


@pytest.mark.parametrize("value", [0, True, 1.5, 10**6])
def test_repeat_rejects_invalid_vectorize(recipe, dataset, value):
    with pytest.raises(jd.UserError, match="vectorize must be"):
        jd.repeat(recipe, dataset, vectorize=value)


def test_program_key_distinguishes_layer_classes_with_same_name(recipe, dataset):
    def make_gain_layer(gain):
        @dataclass(frozen=True)
        class ConstantGain(jd.Layer):
            def __call__(self, x, params, context):
                return gain * x

        return jd.Residual((ConstantGain(),))

    first, second = (recipe.replace(model=(make_gain_layer(gain),)) for gain in (1, 2))
    keys = [compute_program_key(jd.Learner(each, dataset)) for each in (first, first.replace(seed=9), second)]
    assert keys[0] == keys[1] != keys[2]
