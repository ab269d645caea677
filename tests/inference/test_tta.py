import numpy as np
import pytest

import jaxdigits as jd
from jaxdigits.core.data_spec import Examples
from jaxdigits.inference.tta import generate_tta_examples

RECIPE = jd.Recipe(optimizer=jd.Optimizer("sgd", 0.2), batch_size=16, epochs=3, validation=0.25)


def test_tta_averages_original_and_flipped_images():
    x = np.random.default_rng(0).integers(0, 256, (32, 4, 4, 1), np.uint8)
    run = jd.fit(RECIPE, jd.Dataset(x, np.arange(32) % 2), augment={"flip_horizontal": True}, devices=1, progress=False)
    original, flipped = (jd.predict(run, images).probabilities for images in (x, x[:, :, ::-1]))
    augmented = jd.predict(run, x, tta=1).probabilities
    mixed = (original + flipped) / 2
    is_original, is_mixed = (np.isclose(augmented, each, atol=1e-6).all(1) for each in (original, mixed))
    assert (is_original ^ is_mixed).all() and 6 < is_mixed.sum() < 26
    np.testing.assert_allclose(jd.predict(run, x[::-1], tta=1).probabilities, augmented[::-1], atol=1e-6)
    np.testing.assert_array_equal(jd.evaluate(run, jd.Dataset(x, np.arange(32) % 2), tta=1).outputs, augmented)


def test_tta_without_augmentation_shifts_by_at_most_one_pixel():
    x = np.zeros((1, 9, 9, 1), np.float32)
    x[0, 4, 4] = 1
    copies = generate_tta_examples(Examples(x, np.zeros(1), np.arange(1)), jd.Recipe(), 8)
    images = np.concatenate([copy.x for copy in copies])
    np.testing.assert_allclose(images[:, 3:6, 3:6].sum((1, 2, 3)), 1, atol=1e-5)
    assert len(np.unique(images, axis=0)) == 9


def test_tta_rejects_tabular_inputs():
    x = np.random.default_rng(0).normal(size=(32, 4))
    run = jd.fit(RECIPE, jd.Dataset(x, np.arange(32) % 2), devices=1, progress=False)
    with pytest.raises(jd.UserError, match="needs images"):
        jd.predict(run, x, tta=2)


def test_recipe_tta_applies_to_test_split_and_prediction_but_not_to_validation(tmp_path):
    x, y = np.random.default_rng(0).integers(0, 256, (48, 4, 4, 1), np.uint8), np.arange(48) % 2
    data = jd.Dataset(x[:32], y[:32], validation=(x[32:], y[32:]), test=(x[32:], y[32:]))
    jd.fit(RECIPE, data, tta=3, out=tmp_path, devices=1, progress=False)
    run = jd.load(tmp_path)
    plain, augmented = (jd.evaluate(run, data, tta=count) for count in (0, 3))
    assert abs(plain.outputs - augmented.outputs).max() > 0.01
    np.testing.assert_allclose(run.validation.losses, plain.losses, atol=1e-5)
    np.testing.assert_allclose(run.test.losses, augmented.losses, atol=1e-5)
    np.testing.assert_array_equal(jd.predict(run, data).probabilities, augmented.outputs)
