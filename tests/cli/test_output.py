"""Text from the user's data on the command line's stdout and stderr."""

import numpy as np
import pytest

import jaxdigits as jd
from jaxdigits.errors import log
from jaxdigits.utils.formatting import TextTable
from jaxdigits.utils.progress import ProgressBar
from tests.support.command_line import get_output, run_command

CLASSES = ["猫", "\x1b[31mred\x1b]0;title\x07\x9b"]


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    directory = tmp_path_factory.mktemp("output")
    data, run = directory / "data.npz", directory / "run"
    np.savez(data, x=np.arange(40.0)[:, None] % 2, y=CLASSES * 20)
    recipe = jd.Recipe(optimizer=jd.Optimizer("sgd", 1.0), batch_size=4, epochs=3)
    jd.fit(recipe, data, out=run, devices=1, progress=False)
    return {
        "inspect": f"inspect '{data}'",
        "evaluate": f"evaluate '{run}' --data '{data}'",
        "predict": f"predict '{run}' '{data}'",
    }


@pytest.mark.parametrize("command", ["inspect", "evaluate", "predict"])
def test_command_escapes_class_names_on_ascii_terminal(commands, command):
    stdout = get_output(commands[command], encoding="ascii", is_terminal=True)
    assert stdout.isascii() and stdout.replace("\n", "").isprintable()
    assert r"\u732b" in stdout
    assert r"title\x07\x9b" in stdout


def test_predict_writes_exact_utf8_to_redirected_stdout(commands):
    stdout = get_output(commands["predict"], encoding="ascii")
    assert [line.split(",")[1] for line in stdout.split("\n")[1:3]] == CLASSES


def test_print_result_wraps_lines_only_in_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    piped, wrapped = get_output("recipes"), get_output("recipes", is_terminal=True)
    assert max(map(len, wrapped.splitlines())) <= 80 < max(map(len, piped.splitlines()))
    assert wrapped.split() == piped.split()


def test_error_message_escapes_control_characters():
    result = run_command("inspect missing\x1b[2J.csv")
    assert result.status == 2
    assert r"missing\x1b[2J.csv" in result.stderr


def test_warning_escapes_control_characters(caplog):
    log.warning("Skipped %s.", "100%\r\u202e")
    assert caplog.messages == [r"Skipped 100%\r\u202e."]


def test_progress_title_escapes_control_characters(capsys):
    with ProgressBar("Training \x1b[2J", 1, enabled=True):
        assert r"Training \x1b[2J" in capsys.readouterr().err


def test_table_aligns_escaped_cells():
    assert TextTable(("Class", "N"), [("a\x1b\nb", "1")]).format_lines() == ["Class     N", r"a\x1b\nb  1"]
