import numpy as np
import pandas as pd

from jaxdigits.data import compute_fingerprint, hash_examples, inspect_data, load_data


def test_hash_examples_depends_only_on_values():
    rows = np.random.default_rng(0).integers(0, 2, (500, 8)) * [1, 1, 1, 1, 1, 255, 256, 0.5]
    by_value, by_hash = np.unique(rows, axis=0, return_inverse=True)[1], hash_examples(rows)
    np.testing.assert_array_equal(by_value.reshape(-1, 1) == by_value.ravel(), by_hash[:, None] == by_hash)
    assert hash_examples(np.array([[1, 2], [0.5, -0.0]]))[0] == hash_examples(np.array([[1, 2]], np.uint8))[0]
    assert hash_examples(np.array([[0.5, -0.0]])) == hash_examples(np.array([[0.5, 0.0]], np.float32))


def test_fingerprint_is_independent_of_file_format(digits, tmp_path, write_idx, write_image):
    order = np.argsort(digits[1], kind="stable")
    x, y = digits[0][order], digits[1][order]
    write_idx(tmp_path / "labels-idx1-ubyte", y)
    frame = pd.DataFrame(x.reshape(len(x), -1)).add_prefix("pixel").assign(label=y)
    frame.to_csv(tmp_path / "a.csv")
    frame.to_parquet(tmp_path / "a.parquet")
    np.savez(tmp_path / "a.npz", x=x.astype(float), y=y.astype(float))
    for row, (image, label) in enumerate(zip(x, y, strict=True)):
        write_image(tmp_path / "png" / str(label) / f"{row}.png", image)

    sources = [write_idx(tmp_path / "images-idx3-ubyte.gz", x), frame, *tmp_path.glob("a.*"), tmp_path / "png"]
    actual = [inspect_data(load_data(source))["splits"]["all"] for source in sources]
    assert [(info["fingerprint"], info["shape"]) for info in actual] == [(compute_fingerprint(x, y), [28, 28, 1])] * 6
    others = [(x.swapaxes(1, 2), y), (x[::-1], y[::-1]), (x, y + 1), (x, None)]
    assert compute_fingerprint(x, y) not in [compute_fingerprint(*other) for other in others]
