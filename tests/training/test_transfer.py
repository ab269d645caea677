"""Transfer learning from end to end, on a synthetic backbone of two blocks."""

import shutil
from unittest import mock

import jax
import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

import jaxdigits as jd
from jaxdigits.inference import feature_cache
from jaxdigits.models import resnet
from tests.support.numerics import assert_trees_close
from tests.support.synthetic_resnets import compute_reference_features, make_resnet_tensors
from tests.support.training import fit

save_file = pytest.importorskip("safetensors.numpy").save_file

TENSORS = make_resnet_tensors((1, 1))
STEM_KERNEL = TENSORS["conv1.weight"].transpose(2, 3, 1, 0)
LABELS = np.arange(45) % 3
IMAGES = (np.random.default_rng(0).integers(0, 160, (45, 16, 16, 3)) + 90 * np.eye(3)[LABELS, None, None]).astype("u1")
TEST_IMAGES = IMAGES[:6, ::-1]
DATA = jd.Dataset(IMAGES, LABELS)
IMAGENET_MEAN, IMAGENET_STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    directory = tmp_path_factory.mktemp("weights")
    save_file(TENSORS, directory / "model.safetensors")
    with mock.patch.dict(resnet._BLOCKS_PER_STAGE, resnet18=(1, 1)):
        resnet.build_resnet.cache_clear()
        yield jd.recipe(
            "photos-transfer", backbone=directory, image_size=(16, 16), batch_size=4, steps=60, validate_every=20
        )
    resnet.build_resnet.cache_clear()


@pytest.fixture(scope="module")
def frozen_run(recipe):
    return fit(recipe, DATA, test=jd.Dataset(TEST_IMAGES, LABELS[:6]), devices=min(2, jax.device_count()))


@pytest.fixture
def backbone_image_counts(monkeypatch):
    """The number of images in each call of the backbone, starting from an empty feature cache."""
    counts, compute_features = [], feature_cache.FeatureExtractor._compute_features

    def count_and_compute(extractor, x, indices):
        counts.append(len(indices))
        return compute_features(extractor, x, indices)

    monkeypatch.setattr(feature_cache, "_feature_cache", {})
    monkeypatch.setattr(feature_cache.FeatureExtractor, "_compute_features", count_and_compute)
    return counts


def compute_reference_probabilities(run, images, mean=IMAGENET_MEAN, std=IMAGENET_STD):
    head, features = run.weights.params["Dense_0"], compute_reference_features(TENSORS, (images / 255 - mean) / std)
    return softmax(features @ head["kernel"] + head["bias"], axis=1)


def test_frozen_backbone_run_learns(frozen_run):
    assert frozen_run.validation.accuracy == frozen_run.test.accuracy == 1


def test_frozen_backbone_predictions_match_numpy(frozen_run):
    for actual, images in (
        (jd.predict(frozen_run, IMAGES).probabilities, IMAGES),
        (frozen_run.test.outputs, TEST_IMAGES),
    ):
        np.testing.assert_allclose(actual, compute_reference_probabilities(frozen_run, images), atol=1e-5)


def test_frozen_backbone_weights_work_in_full_model(frozen_run):
    predict = jax.jit(jd.Learner(frozen_run.recipe, frozen_run.problem, lowering="native").predict)
    expected = compute_reference_probabilities(frozen_run, IMAGES)
    np.testing.assert_allclose(predict(frozen_run.weights, IMAGES), expected, atol=1e-5)


def test_training_on_cached_features_matches_training_full_model(recipe):
    recipe = recipe.replace(model=(jd.BatchNorm(), jd.Dense(5, "tanh")), optimizer="sgd", steps=8, averaging=0.5)
    source_run = fit(recipe, DATA)
    actual = fit(recipe, DATA, init=source_run).weights
    with mock.patch.object(jd.Recipe, "has_fixed_features", False):
        expected = fit(recipe, DATA, init=source_run).weights
    assert_trees_close(actual, expected, atol=1e-4)
    assert abs(actual.params["Dense_0"]["kernel"] - source_run.weights.params["Dense_0"]["kernel"]).max() > 1e-3


def test_study_computes_features_once_for_each_image(recipe, backbone_image_counts):
    study = jd.cross_validate(recipe, DATA, folds=2, seeds=2, devices=min(2, jax.device_count()), progress=False)
    assert jd.evaluate(study, DATA).accuracy == 1
    assert sum(backbone_image_counts) == len(IMAGES)
    jd.predict(study, 255 - IMAGES[:5])
    assert sum(backbone_image_counts) == len(IMAGES) + 5


def test_stored_run_resumes_and_predicts_without_pretrained_weights(recipe, tmp_path, backbone_image_counts):
    weights_directory = shutil.copytree(recipe.backbone.weights, tmp_path / "weights")
    image_directory, output_directory = tmp_path / "images", tmp_path / "run"
    for index, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        (image_directory / "abc"[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).resize((20 + index, 30)).save(image_directory / "abc"[label] / f"{index}.png")
    recipe = recipe.replace(backbone=weights_directory, schedule="constant")
    expected = fit(recipe, image_directory)
    fit(recipe, image_directory, out=output_directory, steps=20)
    shutil.rmtree(weights_directory)
    feature_cache._feature_cache.clear()

    assert fit(recipe, image_directory, out=output_directory, resume=True).weights_sha256 == expected.weights_sha256
    assert backbone_image_counts == [36, 9, 36, 9]
    loaded = jd.load(output_directory)
    assert jd.evaluate(loaded, image_directory).accuracy == 1
    assert jd.summary(loaded).parameters == sum(leaf.size for leaf in jax.tree.leaves(loaded.weights.params))


def test_backbone_treats_float_grayscale_as_equal_rgb_channels(recipe):
    x = IMAGES[..., :1] / np.float32(255)
    run, rgb_images = fit(recipe, jd.Dataset(x, LABELS == 0)), IMAGES[..., :1].repeat(3, axis=-1)
    expected = compute_reference_probabilities(run, rgb_images, IMAGENET_MEAN.mean(), IMAGENET_STD.mean())
    np.testing.assert_allclose(jd.predict(run, x).probabilities, expected, atol=1e-4)


@pytest.fixture(scope="module")
def fine_tuned_run(frozen_run):
    settings = {"backbone.rate": 0.01, "optimizer.weight_decay": 0, "steps": 1, "validation": 0}
    return fit(frozen_run.recipe.replace(settings), DATA, init=frozen_run)


def test_fine_tuning_multiplies_backbone_learning_rate(frozen_run, fine_tuned_run):
    params = fine_tuned_run.weights.params, frozen_run.weights.params
    max_updates = jax.tree.map(lambda new, old: abs(new - old).max(), *params)
    # The magnitude of Adam's first update is the learning rate.
    np.testing.assert_allclose(jax.tree.leaves(max_updates.pop("Dense_0")), 0.01, rtol=0.05)
    np.testing.assert_allclose(jax.tree.leaves(max_updates), 1e-4, rtol=0.05)


def test_fine_tuning_keeps_backbone_statistics(frozen_run, fine_tuned_run):
    assert_trees_close(fine_tuned_run.weights.stats, frozen_run.weights.stats)


def test_augmented_training_keeps_pretrained_weights(recipe):
    run = fit(recipe, DATA, augment={"flip_horizontal": True}, steps=3, validation=0)
    np.testing.assert_array_equal(run.weights.params["Conv_0"]["kernel"], STEM_KERNEL)


def test_learner_init_uses_pretrained_weights(recipe):
    state = jax.jit(jd.Learner(recipe, DATA).init)(jax.random.key(0))
    np.testing.assert_array_equal(state.params["Conv_0"]["kernel"], STEM_KERNEL)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (IMAGES[:, 0, 0], "needs grayscale or RGB images"),
        (IMAGES[..., :2], "needs grayscale or RGB images"),
        (IMAGES - 99.5, "from 0 to 1 or"),
    ],
    ids=["table", "two-channels", "negative"],
)
def test_backbone_rejects_unsupported_inputs(recipe, x, message):
    with pytest.raises(jd.UserError, match=message):
        fit(recipe, jd.Dataset(x, LABELS), image_size=None)


def test_backbone_rejects_warm_start_from_other_model(recipe):
    with pytest.raises(jd.UserError, match="another model"):
        fit(recipe, DATA, init=fit(jd.Recipe(epochs=1, validation=0), DATA))
