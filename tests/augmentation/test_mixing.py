import jax
import numpy as np
import pytest
from scipy import stats

import jaxdigits as jd
from jaxdigits.augmentation.mixing import mix_inputs, sample_symmetric_beta
from tests.support.training import fit

SEEDS = np.arange(4000, dtype="u4")


@pytest.mark.parametrize("alpha", [0.01, 0.2, 1, 8])
def test_beta_samples_match_scipy(alpha):
    samples, points = np.asarray(sample_symmetric_beta(SEEDS, alpha)), np.linspace(0.01, 0.99, 50)
    assert ((samples >= 0) & (samples <= 1)).all()
    np.testing.assert_allclose((samples[:, None] <= points).mean(0), stats.beta(alpha, alpha).cdf(points), atol=0.03)


@pytest.mark.parametrize(("mixup", "cutmix", "expected_box_share"), [(4, 0, 0), (0, 4, 1), (4, 4, 0.5)])
def test_fraction_is_partner_share_of_pixels(mixup, cutmix, expected_box_share):
    zeros = np.zeros((len(SEEDS), 9, 12, 2), "f4")
    mixed, fractions = map(np.asarray, mix_inputs(zeros, zeros + 1, SEEDS, mixup, cutmix))
    np.testing.assert_allclose(fractions, mixed.mean((1, 2, 3)), atol=1e-5)
    is_box = np.isin(mixed, [0, 1]).all((1, 2, 3))
    assert is_box.mean() == pytest.approx(expected_box_share, abs=0.03)
    masks = mixed[is_box, ..., 0]
    np.testing.assert_array_equal(masks, masks.any(2)[:, :, None] & masks.any(1)[:, None])
    assert np.ptp(mixed[~is_box], axis=(1, 2, 3)).max(initial=0) == 0
    assert fractions.std() > 0.1


def test_mixup_weights_each_label_by_its_share_of_input():
    """The inputs are one-hot labels, and the loss reads the entry of the label. Its mean is E[f^2 + (1 - f)^2]."""
    labels = np.arange(4000) % 4
    recipe = jd.Recipe(scaling="none", augment=jd.Augment(mixup=1), loss=lambda logits, y: logits[np.arange(4000), y])
    learner = jd.Learner(recipe, jd.Dataset(np.eye(4)[labels], labels))
    state = learner.init(jax.random.key(0))._replace(params={"Dense_0": {"kernel": np.eye(4), "bias": np.zeros(4)}})
    _, metrics = jax.jit(learner.step)(state, jd.Batch(np.eye(4)[labels], labels))
    assert metrics["own_loss"] == pytest.approx(2 / 3, abs=0.01)
    assert metrics["accuracy"] == pytest.approx(3 / 4, abs=0.01)  # E[max(f, 1 - f)]


def test_cutmix_rejects_table():
    with pytest.raises(jd.UserError, match="needs images"):
        fit(jd.Recipe(), jd.Dataset(np.eye(20), np.arange(20) % 2), augment={"cutmix": 1})
