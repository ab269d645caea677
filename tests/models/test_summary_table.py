import json

from jaxdigits.models.summary_table import LayerRow, Summary

SUMMARY = Summary(
    "tiny",
    (
        LayerRow("Input", (8, 8, 1), 0, 0),
        LayerRow("Conv 16 3x3", (6, 6, 16), 160, 10_368),
        LayerRow("<head>", (10,), 5_770, 11_520),
    ),
)


def test_str_is_aligned_table_with_size_bars():
    assert str(SUMMARY).splitlines() == [
        "tiny",
        "Layer        Output  Parameters   FLOPs",
        "───────────────────────────────────────",
        "Input         8x8x1           0       0         ███████",
        "Conv 16 3x3  6x6x16         160  10,368  █████████████████████",
        "<head>           10       5,770  11,520           ▒▒▒",
        "───────────────────────────────────────",
        "Total                     5,930  21,888",
    ]


def test_to_dict_round_trips_through_json():
    values = SUMMARY.to_dict()
    assert json.loads(json.dumps(values)) == values
    assert (values["parameters"], values["flops"], values["layers"][1]["shape"]) == (5930, 21888, [6, 6, 16])


def test_repr_html_escapes_layer_names():
    assert "<td>&lt;head&gt;</td>" in SUMMARY._repr_html_()
