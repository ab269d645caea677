from jaxdigits import plots
from jaxdigits.plots.confidence_intervals import MAX_ROWS


def test_spread_truncates_to_first_groups():
    [axes] = plots.spread({f"c{index}": [index] for index in range(2000)}, {}, "validation mae").axes
    assert [label.get_text() for label in axes.get_yticklabels()] == [f"c{index}" for index in range(MAX_ROWS)]
    assert axes.get_title(loc="left") == f"The first {MAX_ROWS} of 2,000"
