from pathlib import Path

import pytest

from jaxdigits import UserError
from jaxdigits.exporting.directory import check_output_directory, write_export


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def directory(tmp_path):
    write_export(tmp_path / "export", {"model.onnx": b"old", "predict.py": b"script"}, {"weights_sha256": "a"})
    return tmp_path / "export"


def test_check_output_directory_requires_overwrite_for_other_weights(directory):
    check_output_directory(directory, "a", overwrite=False)
    with pytest.raises(UserError, match="--overwrite"):
        check_output_directory(directory, "b", overwrite=False)
    check_output_directory(directory, "b", overwrite=True)
    write_export(directory, {"model.stablehlo": b"new"}, {"weights_sha256": "b"})
    assert set(read_files(directory.parent)) == {"export/model.stablehlo", "export/model.json"}


@pytest.mark.parametrize("name", ["notes.txt", "predict.py", "model.json"])
def test_check_output_directory_rejects_user_files(directory, name):
    (directory / name).write_text("{}")
    with pytest.raises(UserError, match="not part of an export, or was edited"):
        check_output_directory(directory, "a", overwrite=True)


def test_check_output_directory_rejects_file_and_working_directory(directory, monkeypatch):
    with pytest.raises(UserError, match="Not a directory"):
        check_output_directory(directory / "model.onnx", "a", overwrite=True)
    monkeypatch.chdir(directory)
    with pytest.raises(UserError, match="working directory"):
        check_output_directory(Path(), "a", overwrite=True)


@pytest.mark.parametrize(("method", "failing_name"), [("write_bytes", "model.json"), ("rename", "new")])
def test_write_export_keeps_previous_export_on_failure(directory, monkeypatch, method, failing_name):
    before, original = read_files(directory.parent), getattr(Path, method)

    def fail(path, argument):
        if path.name.endswith(failing_name):
            raise OSError(28, "No space left on device")
        return original(path, argument)

    monkeypatch.setattr(Path, method, fail)
    with pytest.raises(UserError, match="No space left"):
        write_export(directory, {"model.onnx": b"new"}, {"weights_sha256": "b"})
    assert read_files(directory.parent) == before
