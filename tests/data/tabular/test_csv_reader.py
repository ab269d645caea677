import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jaxdigits.data import load_data
from jaxdigits.errors import UserError
from jaxdigits.preprocessing.input_spec import prepare_training_inputs

CANONICAL_CSV = "width,mass,label\n1.5,-20,cat\n2.25,1300.5,dog\n3,0.125,cat\n"
DIALECTS = {
    "clean": CANONICAL_CSV,
    "bom": "\ufeff" + CANONICAL_CSV,
    "crlf": CANONICAL_CSV.replace("\n", "\r\n"),
    "cr": CANONICAL_CSV.replace("\n", "\r"),
    "no last line end": CANONICAL_CSV.strip(),
    "tabs": CANONICAL_CSV.replace(",", "\t"),
    "decimal commas": CANONICAL_CSV.replace(",", ";").replace(".", ","),
    "excel hint": "sep=;\n" + CANONICAL_CSV.replace(",", ";"),
    "padded": CANONICAL_CSV.replace(",", " , "),
    "quoted": '"' + CANONICAL_CSV.replace(",", '","').replace("\n", '"\n"')[:-1],
    "blank rows": "\n" + CANONICAL_CSV.replace("cat\n", "cat\n\n  \n,,\n"),
    "title": "Pets,,\n,,\n" + CANONICAL_CSV,
    "title with a year": "Pets,2024\n" + CANONICAL_CSV,
    "comments": "# Exported, as ever, by me\n# Source: home\n" + CANONICAL_CSV,
    "commented header": "# " + CANONICAL_CSV,
    "capitals": CANONICAL_CSV.replace("width,mass,label", "WIDTH,Mass,LABEL"),
    "trailing separator": CANONICAL_CSV.replace("\n", ",\n"),
    "trailing separator but not in the header": CANONICAL_CSV.replace("t\n", "t,\n").replace("g\n", "g,\n"),
    "pandas index": ",width,mass,label\n0,1.5,-20,cat\n1,2.25,1300.5,dog\n2,3,0.125,cat\n",
    "typographic minus": CANONICAL_CSV.replace("-", "\u2212"),
}


@pytest.mark.parametrize("text", DIALECTS.values(), ids=DIALECTS)
def test_read_csv_accepts_common_dialects(load_text, text):
    split = load_text(text)
    assert split.x.tolist() == [[1.5, -20], [2.25, 1300.5], [3, 0.125]]
    assert (split.y.tolist(), split.ids) == (["cat", "dog", "cat"], None)
    assert [name.lower() for name in split.columns] == ["width", "mass"]


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("0,1\n2,3\n", [[0, 1], [2, 3]]),
        ("0,1\n2.5,3.5\n", [[2.5, 3.5]]),  # pandas' default names
        ("1,5;2,5\n3,5;4\n", [[1.5, 2.5], [3.5, 4]]),
        ("# a b\n1.0e+00 2.0e+00\n", [[1, 2]]),  # numpy.savetxt
        ("x\n1\n2\n", [[1], [2]]),
        ('a,note\n1,"two\nlines"\n2,5" nail\n', [[1], [2]]),
    ],
)
def test_read_csv_infers_header(load_text, text, rows):
    assert load_text(text).x.tolist() == rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\na,b\n1,2\n\n3,\n", "line 6, column 'b': the value is missing"),
        ("a,b\n1,2\n3,four\n", "line 3, column 'b': 'four' is not"),
        ("a,b\n1,inf\n", "line 2, column 'b'"),
        ("a,b\n1,$2\n3,$4\n", "line 2, column 'b'"),
        ("a,b\n1,2\n3\n4,5\n", "line 3: the table has 2 columns, but this row has 1"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "line 3: .* has 3"),
        ("1,,3\n4,5,6\n7,8,9\n", "line 1, column '2'"),
        ("1,2\n4,5,6\n7,8,9\n", "line 1: "),
        ("a\tb\n1,234\t2\n", "ambiguous separator"),
        ("a;b\n1.234;2,5\n", "ambiguous separator"),
        ("a;y\n2,5;1.234\n", "column 'y'.*ambiguous separator"),
        ('a,y\n1,"1,250.5"\n2,"2,100.5"\n3,9.5\n', "line 2, column 'y'"),
        ("a,label\n1,0\n2,1\n3,l\n", "line 4, column 'label'"),
        ("a,label\n1,cat\n2,\n", "line 3, column 'label'"),
        ("id,a,y\n1,2,3\nTotal,2,3\n", "line 3.*totals"),
        ('a,note\n1,"open\n2,b\n3,c\n', "quotation marks"),
        ("a,A\n1,2\n", "two columns named 'A'"),
        ("a,b\n", "no rows"),
        (" \n", "is empty"),
        (CANONICAL_CSV.encode("utf-16"), "not UTF-8"),
        (b"a,b\n" + b"1,x\n" * 9000 + b"1,\xe9\n", "not UTF-8"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_read_csv_reports_invalid_content(load_text, text, message):
    with pytest.raises(UserError, match=f"table.csv.*{message}"):
        prepare_training_inputs(load_text(text), image_size=None)


@settings(derandomize=True, deadline=None, max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=st.lists(st.tuples(*[st.floats(-1e6, 1e6, width=32)] * 3), min_size=1, max_size=30),
    separator=st.sampled_from(",;\t|"),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    index=st.booleans(),
)
def test_read_csv_round_trips_pandas_output(load_text, rows, separator, line_end, index):
    frame = pd.DataFrame(rows, columns=["a", "b", "c"])
    split = load_text(frame.to_csv(sep=separator, lineterminator=line_end, index=index))
    np.testing.assert_array_equal(split.x, frame.to_numpy(np.float32))


def test_read_csv_parses_wide_table_and_locates_last_cell_error(load_text):
    cells = np.random.default_rng(0).integers(0, 256, (500, 785))
    text = "".join(",".join(map(str, row)) + "\r\n" for row in cells.tolist())
    np.testing.assert_array_equal(load_text(text).x.reshape(500, -1), cells[:, 1:])
    with pytest.raises(UserError, match="line 500, column '785'"):
        load_text(text.rstrip() + "x")


@pytest.mark.parametrize(
    "name", ["digit_recognizer_train_head", "digit_recognizer_test_head", "mnist_train_100", "fashion_mnist_train_head"]
)
def test_read_csv_matches_pandas_on_real_files(public_data, name):
    path = public_data / "wild" / "csv" / f"{name}.csv"
    cells = pd.read_csv(path, header=None if name == "mnist_train_100" else 0).to_numpy()
    split = load_data(path).splits["all"]
    np.testing.assert_array_equal(split.x, cells[:, -784:].reshape(-1, 28, 28, 1))
    np.testing.assert_array_equal(split.y, None if "test" in name else cells[:, 0])
