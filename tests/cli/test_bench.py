import pytest

from tests.support.command_line import get_output

BENCH = "bench sine-mlp --batch-size 4 --batch-size 8 --devices 1 --seconds 0.02"


def test_bench_json_has_released_keys_for_each_batch_size():
    results = get_output(f"{BENCH} --json")["results"]
    configurations = [(each["recipe"], each["batch_size"], each["devices"], each["precision"]) for each in results]
    assert configurations == [("sine-mlp", size, 1, "float32") for size in (4, 8)]
    for result in results:
        assert " ".join(result) == (
            "recipe batch_size platform devices precision lowering parameters ms_per_step rounds "
            "examples_per_second compile_seconds flops_per_second peak_flops_per_second"
        )
        assert result["examples_per_second"] == pytest.approx(1000 * result["batch_size"] / result["ms_per_step"])


def test_bench_prints_row_for_each_batch_size():
    rows = [line.split()[:2] for line in get_output(BENCH).splitlines()]
    assert rows == [["recipe", "batch"], ["sine-mlp", "4"], ["sine-mlp", "8"]]
