import io
from pathlib import Path

import pandas as pd
import pytest

from tests.support.command_line import get_output

pytestmark = pytest.mark.usefixtures("train_result")


def test_predict_writes_csv_to_stdout(labels):
    table = pd.read_csv(io.StringIO(get_output("predict run kaggle/test.csv")))
    assert list(table) == ["id", "label", "confidence"]
    assert table["label"].tolist() == labels[100:].tolist()


@pytest.mark.parametrize(
    ("flag", "header", "first_id"),
    [("--like kaggle/sample_submission.csv", "Id,Digit", 0), ("--submission", "ImageId,Label", 1)],
)
def test_predict_writes_kaggle_submission(labels, flag, header, first_id):
    result = get_output(f"predict run kaggle --out submission.csv {flag} --json")
    assert result == {"examples": 30, "blank": 0, "path": "submission.csv"}
    rows = [f"{index},{label}" for index, label in enumerate(labels[100:], first_id)]
    assert Path("submission.csv").read_text().splitlines() == [header, *rows]
