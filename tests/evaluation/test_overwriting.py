import numpy as np
import pytest

from jaxdigits.errors import UserError
from jaxdigits.evaluation.predictions import Predictions

PREDICTIONS = Predictions(np.array([[0.9, 0.1], [0.3, 0.7]]), ("cat", "dog"), np.array(["a", "b"]))
OTHER_FILES = {
    "measurements.csv": b"id,width,label\na,1,cat\n",
    "labels.csv": b"id,label\na,dog\nb,cat\n",
    "train.csv": b"id,label\r\na,dog\r\nb,cat\r\n",
    "run.json": b'{\n  "format": 1\n}',
    "manifest.ocdbt": bytes(range(256)),
}


@pytest.mark.parametrize("method", ["to_csv", "to_submission"])
@pytest.mark.parametrize("name", OTHER_FILES)
def test_predictions_do_not_overwrite_other_files(tmp_path, method, name):
    path = tmp_path / name
    path.write_bytes(OTHER_FILES[name])
    with pytest.raises(UserError, match=name):
        getattr(PREDICTIONS, method)(path)
    assert path.read_bytes() == OTHER_FILES[name]


def test_to_submission_does_not_overwrite_its_sample(tmp_path):
    sample = tmp_path / "sample.csv"
    sample.write_text("id,animal\na,dog\nb,dog\n")
    with pytest.raises(UserError, match="sample submission"):
        PREDICTIONS.to_submission(tmp_path / "." / "sample.csv", like=sample)
    assert sample.read_text() == "id,animal\na,dog\nb,dog\n"


@pytest.mark.parametrize("name", ["out.csv", "test_predictions.csv"])
def test_predictions_replace_empty_file_and_earlier_predictions(tmp_path, name):
    path, sample = tmp_path / name, tmp_path / "sample.csv"
    sample.write_text("id,animal\na,dog\nb,dog\n")
    path.touch()
    PREDICTIONS.to_csv(path, probabilities=True)
    PREDICTIONS.to_submission(path)
    PREDICTIONS.to_csv(path)
    for _ in range(2):
        PREDICTIONS.to_submission(path, like=sample)
    assert path.read_text() == "id,animal\na,cat\nb,dog\n"
