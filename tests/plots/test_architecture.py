from jaxdigits import plots
from jaxdigits.models.summary_table import LayerRow, Summary


def test_network_scales_cuboids_without_overlapping_labels():
    rows = (
        LayerRow("Input", (28, 28, 1), 0, 0),
        LayerRow("Backbone_0/Block_12/Bottleneck_3/Conv_0", (7, 7, 64), 12_345_678, 1),
        LayerRow("Dense 10", (10,), 31_370, 1),
    )
    figure = plots.network(Summary("net", rows))
    figure.draw_without_rendering()
    [axes] = figure.axes
    image, feature_map, _ = (front.get_window_extent() for front in axes.patches[::3])
    assert image.height > feature_map.height
    assert image.width < feature_map.width

    labels = [text for text in axes.texts if text.get_text()]
    assert labels[2].get_text().endswith("/Conv_0")
    boxes = [label.get_window_extent() for label in labels]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * 6


def test_network_omits_middle_layers_of_deep_model():
    figure = plots.network(Summary("deep", tuple(LayerRow(f"Dense {n}", (8,), 1, 1) for n in range(300))))
    assert {"Dense 0", "246 more", "Dense 299"} < {text.get_text() for text in figure.axes[0].texts}
