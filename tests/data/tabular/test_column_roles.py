import numpy as np
import pandas as pd
import pytest

from jaxdigits.data import load_data
from jaxdigits.errors import UserError
from jaxdigits.preprocessing.input_spec import prepare_training_inputs

LAYOUTS = {
    "kaggle": lambda frame: frame.to_csv(index=False),
    "reversed": lambda frame: frame.iloc[:, ::-1].to_csv(index=False),
    "alphabetical": lambda frame: frame.sort_index(axis=1).to_csv(),
    "extra columns": lambda frame: frame.assign(ID=range(900, 912), writer=3, note="ok").to_csv(index=False),
    "floats": lambda frame: frame.astype(float).to_csv(index=False),
    "headerless": lambda frame: frame.to_csv(index=False, header=False),
    "headerless, label last": lambda frame: frame[[*frame.columns[1:], "label"]].to_csv(index=False, header=False),
    "numbered by pandas": lambda frame: pd.DataFrame(frame.to_numpy()).to_csv(),
    "numbered pixels": lambda frame: frame.set_axis(["Class", *range(784)], axis=1).to_csv(index=False),
    "row x column": lambda frame: frame.set_axis(
        ["label", *(f"{row}x{column}" for row in range(1, 29) for column in range(1, 29))], axis=1
    ).to_csv(index=False),
    "one-hot": lambda frame: pd.get_dummies(frame, columns=["label"]).to_csv(index=False),
}


@pytest.fixture(scope="module")
def kaggle_frame(digits):
    pixels = pd.DataFrame(digits[0].reshape(12, 784)).add_prefix("pixel")
    return pd.concat([pd.DataFrame({"label": digits[1]}), pixels], axis=1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pixel_table_layouts_load_same_images(load_text, kaggle_frame, digits, layout):
    split = load_text(LAYOUTS[layout](kaggle_frame))
    assert split.x.dtype == np.uint8
    np.testing.assert_array_equal(split.x[..., 0], digits[0])
    assert split.y.tolist() == digits[1].tolist()


def test_pixel_table_rejects_missing_column(kaggle_frame):
    with pytest.raises(UserError, match=r"expected 784.*number 300"):
        load_data(kaggle_frame.drop(columns="pixel300"))


def test_target_is_explicit_column_else_default(load_text):
    text = "x,y,Target,price\n1,2,3,4.5\n"
    assert (load_text(text).columns, load_text(text).y.tolist()) == (("x", "y", "price"), [3])
    assert (load_text(text, target="PRICE").y.tolist(), load_text(text, target="PRICE").target) == ([4.5], "price")
    assert load_text("5.1,3.5,setosa\n4.9,3.0,virginica\n", target="3").y.tolist() == ["setosa", "virginica"]
    with pytest.raises(UserError, match=r"no column 'cost'.*'price'"):
        load_text(text, target="cost")


@pytest.mark.parametrize(
    "labels", [["007", "010"], ["None", "Some"], [10, 30], [-1, 1], ["1", "2", "3", "A", "B"], ["True", "False"]]
)
def test_target_column_preserves_label_values(load_text, labels):
    assert load_text("a,label\n" + "".join(f"1,{label}\n" for label in labels)).y.tolist() == labels


def test_id_column_is_preserved_and_excluded_from_features(load_text):
    split = load_text("PassengerId,shop_id,a\n007,1,5\n010,2,6\n")
    assert (split.ids.tolist(), split.columns) == (["007", "010"], ("shop_id", "a"))
    assert load_text("shop_id,a\n1,5\n1,6\n").columns == ("shop_id", "a")


def test_text_columns_are_ignored_with_warning(load_text, caplog):
    assert load_text("name,a,member\nAda,1,TRUE\nBo,2,false\n").x.tolist() == [[1, 1], [2, 0]]
    assert "'name'" in caplog.text


@pytest.mark.parametrize("as_parquet", [False, True])
def test_typed_tables_preserve_values_and_report_nulls(tmp_path, as_parquet):
    def load(frame):
        if as_parquet:
            frame.to_parquet(tmp_path / "a.parquet")
        return load_data(tmp_path / "a.parquet" if as_parquet else frame).splits["all"]

    frame = pd.DataFrame(
        {"a": pd.array([1, 2], "Int64"), "b": [True, False], "c": ["1.5", "2"], "y": pd.Categorical(["u", "v"])},
        index=pd.Index([70, 50], name="id"),
    )
    split = load(frame)
    assert (split.x.tolist(), split.y.tolist(), split.ids.tolist()) == (
        [[1, 1, 1.5], [2, 0, 2]],
        ["u", "v"],
        ["70", "50"],
    )
    assert load(frame.rename_axis(None).assign(y=[0.1, 1e-9])).y.tolist() == [0.1, 1e-9]
    with pytest.raises(UserError, match="row 2, column 'a': the value is missing"):
        prepare_training_inputs(load(frame.assign(a=pd.array([1, None], "Int64"))), image_size=None)


def test_read_parquet_reports_corrupt_file(load_text):
    with pytest.raises(UserError, match=r"a.parquet as a Parquet"):
        load_text("not parquet", "a.parquet")


def test_codes_are_text_but_dates_and_prices_are_errors(caplog):
    frame = pd.DataFrame({"age": [3, 4], "cabin": ["C85", "room 7"], "label": [0, 1]})
    assert prepare_training_inputs(load_data(frame).splits["all"])[1].columns == ("age",)
    assert "'cabin'" in caplog.text
    for cell in ("$5", "2024-01-31"):
        with pytest.raises(UserError, match="column 'cabin'"):
            prepare_training_inputs(load_data(frame.assign(cabin=cell)).splits["all"])
