import numpy as np
import pytest
from scipy.special import softmax

from jaxdigits import plots
from jaxdigits.errors import UserError

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

POINTS = np.array([[-3.0, -1.0], [3.0, 4.0], [1.0, 0.0]])


def test_decision_boundary_follows_equal_probabilities():
    def predict(points):  # the classes tie on y = 2x + 1
        return softmax(np.column_stack([2 * points[:, 0] + 1, points[:, 1]]), axis=1)

    [axes] = plots.decision_boundary(predict, POINTS, np.array([1, 0, 0]), ("below", "above")).axes
    boundary, below, above = axes.collections
    x, y = boundary.get_paths()[0].vertices.T
    np.testing.assert_allclose(y, 2 * x + 1, atol=0.01)
    assert (below.get_offsets().tolist(), above.get_offsets().tolist()) == (POINTS[1:].tolist(), POINTS[:1].tolist())
    [regions] = axes.images
    assert regions.origin == "lower"
    np.testing.assert_allclose(regions.get_array()[0, -1, :3], below.get_facecolor()[0, :3])


def test_decision_boundary_requires_two_features():
    with pytest.raises(UserError, match=r"two features.*\(4, 3\)"):
        plots.decision_boundary(np.exp, np.zeros((4, 3)), np.zeros(4, int), (0, 1))


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_regression_fit_extrapolates_single_feature(shape):
    def predict(x):
        assert x.ndim == len(shape)
        return x.ravel() ** 2

    x = np.linspace(0, 4, 9)
    [axes] = plots.regression_fit(predict, x.reshape(shape), x**2).axes
    inputs, fitted = axes.lines[0].get_data()
    assert (inputs.min(), inputs.max()) == (-2, 6)
    np.testing.assert_allclose(fitted, inputs**2)


def test_regression_fit_plots_predictions_against_targets():
    [axes] = plots.regression_fit(lambda x: x.sum(axis=1), POINTS, np.array([10, 20, 30])).axes
    assert axes.collections[0].get_offsets().tolist() == [[10, -4], [20, 7], [30, 1]]
