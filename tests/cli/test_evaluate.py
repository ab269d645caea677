import pytest

from tests.support.command_line import get_output


def test_evaluate_matches_test_scores_of_train(train_result):
    scores = get_output("evaluate run --data holdout.csv --json")
    for key in ("examples", "loss", "accuracy", "seen_in_training", "accuracy_unseen"):
        assert scores[key] == pytest.approx(train_result["test"][key], abs=1e-6)


def test_evaluate_prints_overlap_warning_and_class_table(train_result):
    stdout = get_output("evaluate run --data holdout.csv")
    assert stdout.count("Seen in training: ") == 1
    assert [line.split()[0] for line in stdout.splitlines()[1:]] == ["Class", "0", "1", "2", "3"]


def test_evaluate_reads_arrays_named_by_keys(train_result):
    assert get_output("evaluate run --data named_test.npz --keys a,b --json")["accuracy"] == 1
