import pytest

import jaxdigits as jd
from jaxdigits import Conv, Dense, Pool, Residual


@pytest.mark.parametrize(
    ("layers", "shape", "message"),
    [
        ((Conv(2),), (5,), "needs images"),
        ((Conv(2), Pool(3)), (4, 9, 1), "too small.*Pool 3x3 gets 2x7"),
        ((Pool(2, padding=2),), (8, 8, 1), "padding must be less than size, got padding=2 and size=2"),
        ((Residual((Conv(1),)),), (8, 8, 1), r"body has output shape \(6, 6, 1\), but its shortcut \(8, 8, 1\)"),
        ((Residual((Dense(4),), (Dense(4),)),), (8, 8, 1), "cannot turn images into vectors"),
    ],
)
def test_shape_inference_rejects_incompatible_layers(layers, shape, message):
    with pytest.raises(jd.UserError, match=message):
        jd.summary(jd.Recipe(model=layers, usual_shape=shape))
