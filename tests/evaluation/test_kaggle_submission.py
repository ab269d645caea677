import logging
import zipfile

import numpy as np
import pytest

from jaxdigits.errors import UserError
from jaxdigits.evaluation.kaggle_submission import read_sample_submission
from jaxdigits.evaluation.predictions import Predictions

BINARY = np.array([[0.9, 0.1], [0.3, 0.7]], np.float32)
MULTICLASS = np.array([[0.5, 0.3, 0.2], [0.1, 0.2, 0.7]], np.float32)


@pytest.fixture
def submit(tmp_path):
    """Return a function that writes a submission and returns its text, with spaces for line breaks."""

    def submit(outputs, classes, ids=None, sample=None):
        like = None if sample is None else tmp_path / "sample.csv"
        if like:
            like.write_text(sample.replace(" ", "\r\n"), newline="")
        predictions = Predictions(np.asarray(outputs), classes, None if ids is None else np.array(ids))
        predictions.to_submission(tmp_path / "submission.csv", like=like)
        return " ".join((tmp_path / "submission.csv").read_text().splitlines())

    return submit


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\ufeffId;Label\r\n007;0.50\r\n\r\nNA;\r\n", {"Id": ["007", "NA"], "Label": ["0.50", ""]}),
        ("ImageId,Label\n1,0\n2,0\n", {"ImageId": ["1", "2"], "Label": ["0", "0"]}),
        ("file,kind\na.png,cat\n", {"file": ["a.png"], "kind": ["cat"]}),
        ("id,0,1\n5,0.5,0.5\n", {"id": ["5"], "0": ["0.5"], "1": ["0.5"]}),
    ],
)
def test_read_sample_submission_preserves_text(tmp_path, text, expected):
    (tmp_path / "sample.csv").write_bytes(text.encode())
    assert {name: cells.tolist() for name, cells in read_sample_submission(tmp_path / "sample.csv").items()} == expected


def test_read_sample_submission_rejects_missing_file(tmp_path):
    with pytest.raises(UserError, match=r"Cannot read .*sample.csv"):
        read_sample_submission(tmp_path / "sample.csv")
    zipfile.ZipFile(tmp_path / "sample.csv.zip", "w").close()
    with pytest.raises(UserError, match="contains 0 files"):
        read_sample_submission(tmp_path / "sample.csv.zip")


def test_to_submission_writes_default_columns(submit):
    assert submit(BINARY, (3, 8)) == "ImageId,Label 1,3 2,8"
    assert submit(BINARY, (3, 8), ids=[0, 5]) == "id,label 0,3 5,8"


def test_to_submission_without_ids_uses_sample_order(submit):
    assert submit(BINARY, (3, 8), sample="Row,Digit 007,0 -x(,0") == "Row,Digit 007,3 -x(,8"


@pytest.mark.parametrize(
    ("ids", "first", "second"),
    [
        ([12, 3], "12", "3"),
        ([12.0, 3.0], "012", "003"),
        (["test/12.jpg", "test/3.jpg"], "12", "3"),
        (["C:\\test\\a.b.png", "C:\\test\\a.c.png"], "a.b", "a.c"),
        (["test/a.jpg", "test/a.png"], "a.jpg", "a.png"),
        (["/data/test/a.jpg", "/data/test/b.jpg"], "test/a.jpg", "test/b.jpg"),
        (["01.png", "1.png"], "01", "1"),
        ([2**60, 2**60 + 1], str(2**60), str(2**60 + 1)),
    ],
)
def test_to_submission_matches_normalized_ids(submit, ids, first, second):
    assert submit(BINARY, (0, 1), ids, f"id,label {second},0 {first},0") == f"id,label {second},1 {first},0"


def test_to_submission_finds_id_column_at_any_position(submit):
    assert submit(BINARY, (0, 1), [1, 2], "label,Id 0,2 0,1") == "label,Id 1,2 0,1"
    assert submit(BINARY, ("a", "b"), sample="Image,Id 1.jpg,a 2.jpg,a") == "Image,Id 1.jpg,a 2.jpg,b"
    for name in ("ImageId", "PassengerId", "file"):
        assert submit(BINARY, (3, 8), sample=f"Label,{name} 0,1 0,2") == f"Label,{name} 3,1 8,2"


@pytest.mark.parametrize(
    ("outputs", "classes", "sample", "expected"),
    [
        (BINARY, ("cats", "dogs"), "id,label 1,0.5 2,0.5", "id,label 1,0.1 2,0.7"),
        (BINARY, ("cat", "dog"), "id,cat 1,0.5 2,0.5", "id,cat 1,0.9 2,0.3"),
        (BINARY, ("cat", "dog"), "id,label 1,cat 2,cat", "id,label 1,cat 2,dog"),
        (BINARY, ("cats", "dogs"), "id;label 1;0,5 2;0,5", "id,label 1,0.1 2,0.7"),
        (BINARY, (3, 8), "id,label 1,NA 2,NaN", "id,label 1,3 2,8"),
        (BINARY, ("cat", "dog"), "id,label 1,? 2,?", "id,label 1,cat 2,dog"),
        (BINARY, ("0.5", "1.5"), "id,label 1,0.5 2,0.5", "id,label 1,0.5 2,1.5"),
        (BINARY, (-1, 1), "id,label 1,0 2,0", "id,label 1,-1 2,1"),
        (MULTICLASS, ("a", "b", "c"), "id,C,A,B 1,0,0,0 2,0,0,0", "id,C,A,B 1,0.2,0.5,0.3 2,0.7,0.1,0.2"),
        (MULTICLASS, (1, 2, 3), "id,c3,c2,c1 1,1,0,0 2,1,0,0", "id,c3,c2,c1 1,0.2,0.3,0.5 2,0.7,0.2,0.1"),
        ([-2.5, 3.0], None, "Id,Price 1,0.5 2,0.5", "Id,Price 1,-2.5 2,3.0"),
    ],
)
def test_to_submission_infers_labels_or_probabilities(submit, caplog, outputs, classes, sample, expected):
    with caplog.at_level(logging.WARNING, "jaxdigits"):
        assert submit(outputs, classes, sample=sample) == expected
    assert not caplog.records


@pytest.mark.parametrize(
    ("outputs", "classes", "ids", "sample", "message"),
    [
        (BINARY, (0, 1), None, "id,label 1,0 2,0 3,0", "3 rows for 2 predictions"),
        (BINARY, (0, 1), [1, 2], "id,label 1,0 2,0 3,0", "no prediction: '3'"),
        (
            BINARY,
            (0, 1),
            ["t/1.jpg", "t/9.jpg"],
            "id,label 1,0 2,0",
            "no prediction: '2'.* missing from the sample: 't/9.jpg'",
        ),
        (BINARY, (0, 1), ["a/1.jpg", "b/1.jpg"], "id,label 1,0 2,0", "more than once: 'a/1.jpg', 'b/1.jpg'"),
        (BINARY, (0, 1), [1, 2], "id,label 1,0 1,0", "Duplicate sample ids: '1'"),
        (BINARY, (0, 1), [1.5, 2.5], "id,label 1,0 2,0", "missing from the sample: '1.5', '2.5'"),
        (BINARY, ("cat", "dog"), None, "id,label 1,0 2,0", "contains '0', but the model's classes are 'cat', 'dog'"),
        (BINARY, (0, 1), None, "id,label 1,cat 2,cat", "contains 'cat'"),
        (MULTICLASS, (0, 1, 2), None, "id,label 1,0.5 2,0.5", "model has 3 classes"),
        (MULTICLASS, ("a", "b", "c"), None, "id,a,b 1,0,0 2,0,0", "Unmatched names: 'c'"),
        ([1.0, 2.0], None, None, "id,x,y 1,0,0 2,0,0", "predicts one value"),
    ],
)
def test_to_submission_rejects_mismatch_and_keeps_existing_file(
    submit, tmp_path, outputs, classes, ids, sample, message
):
    (tmp_path / "submission.csv").write_text("old")
    with pytest.raises(UserError, match=f"sample.csv.*{message}"):
        submit(outputs, classes, ids, sample)
    assert (tmp_path / "submission.csv").read_text() == "old"


def test_to_submission_warns_about_unknown_class_names(submit, caplog):
    assert submit(BINARY, ("cats", "dogs"), sample="id,label 1,cat 2,cat") == "id,label 1,cats 2,dogs"
    assert "contains 'cat'" in caplog.text


def test_to_submission_escapes_only_unsafe_formulas(submit, caplog):
    assert submit(BINARY, ("+ve", "-")) == "ImageId,Label 1,+ve 2,-"
    assert submit(BINARY, ("=<5", "a"), sample="id,label 1,=<5 2,a") == "id,label 1,=<5 2,a"
    assert not caplog.records
    assert submit(BINARY, ("=SUM(A1)", "a"), ids=["x", "-cmd|y"]) == "id,label x,'=SUM(A1) '-cmd|y,a"
    assert "'=SUM(A1)' as a formula" in caplog.text
