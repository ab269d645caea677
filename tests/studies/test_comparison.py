import json
from dataclasses import replace

import numpy as np
import pytest

import jaxdigits as jd

LEARNING_RATE = "optimizer.learning_rate"


def test_compare_detects_significant_difference(seed_study, recipe, dataset, options):
    untrained = jd.repeat(recipe.replace({LEARNING_RATE: 1e-6}), dataset, 8, **options)
    comparison = jd.compare(untrained, seed_study)
    assert comparison.difference == pytest.approx(untrained.mean - seed_study.mean) and comparison.interval[1] < 0
    assert comparison.significant and repr(comparison).startswith("The second is better")


def test_compare_finds_no_difference_between_seeds_of_one_recipe(seed_study, recipe, dataset, options):
    assert not jd.compare(jd.repeat(recipe, dataset, [7, 8, 9], **options), seed_study).significant


def test_compare_uses_out_of_fold_scores(fold_study, recipe, dataset, options):
    untrained = jd.cross_validate(recipe.replace({LEARNING_RATE: 1e-6}), dataset, 3, **options)
    means = [study.table["validation_accuracy"].mean() for study in (fold_study, untrained)]
    assert jd.compare(fold_study, untrained).difference == pytest.approx(means[0] - means[1])


def test_comparison_prefers_lower_mae():
    assert repr(jd.Comparison("test", "mae", -1.0, (-1.5, -0.5), 0.01, 0.05)).startswith("The first is better")


def test_compare_rejects_different_examples(seed_study, fold_study, recipe, dataset, options):
    for other in (jd.repeat(recipe, dataset, 2, split_seed=1, **options), fold_study):
        with pytest.raises(jd.UserError, match="different validation examples"):
            jd.compare(seed_study, other, split="validation")


def test_compare_rejects_single_run(seed_study, recipe, dataset, options):
    for other in (seed_study.runs[0], jd.repeat(recipe, dataset, 1, **options)):
        with pytest.raises(jd.UserError, match="One run"):
            jd.compare(seed_study, other)


def mark_diverged(study, index):
    members = list(study.members)
    members[index] = replace(members[index], scores={}, weights_sha256=None, error="Training diverged.")
    return replace(study, runs=study.runs[:index] + study.runs[index + 1 :], members=tuple(members))


def test_compare_scores_diverged_seed_as_constant_predictor(seed_study):
    index = int(np.argmin(seed_study.scores))  # dropping it would raise the mean
    comparison = jd.compare(mark_diverged(seed_study, index), seed_study)
    assert comparison.difference == pytest.approx((1 / 3 - seed_study.scores[index]) / 3)  # three balanced classes
    assert json.loads(json.dumps(comparison.to_dict()))["diverged"] == [1, 0]


def test_compare_scores_diverged_fold_member_as_constant_predictor(fold_study):
    evaluation = fold_study.runs[0].validation
    majority_fraction = evaluation.support.max() / evaluation.examples
    comparison = jd.compare(fold_study, mark_diverged(fold_study, 0))
    assert comparison.difference == pytest.approx((evaluation.accuracy - majority_fraction) / len(fold_study.members))


def test_compare_scores_diverged_regression_no_better_than_worst_run(recipe, dataset, options):
    x = dataset.splits["train"].x
    untrained = recipe.replace({LEARNING_RATE: 1e-9}, task="regression", epochs=1)
    study = jd.repeat(untrained, jd.Dataset(x, x[:, 0] + 0.5), 3, **options)
    targets = study.validation.targets
    assert max(study.scores) > abs(targets - np.median(targets)).mean()
    comparison = jd.compare(mark_diverged(study, 0), study)
    assert comparison.difference == pytest.approx((max(study.scores) - study.scores[0]) / 3, abs=1e-6)
