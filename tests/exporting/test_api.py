import json
import runpy
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pandas as pd
import pytest
from safetensors.numpy import load_file

import jaxdigits as jd

onnxruntime = pytest.importorskip("onnxruntime")

RNG = np.random.default_rng(0)
IMAGES = RNG.integers(0, 256, (24, 10, 8, 3), dtype="u1")
NAMES = np.array(["ant", "=bee", "čat"])[np.arange(24) % 3]
TABLE = pd.DataFrame(RNG.normal([0, 50, -3], [1, 20, 0.1], (24, 3)), columns=["a", "b c", "d"])
FEATURES = TABLE.to_numpy("f4")

# Runs each export's predict.py in a process that cannot import the modules in argv[1].
STANDALONE_SCRIPT = """
import runpy, sys
import numpy as np

sys.modules.update(dict.fromkeys(sys.argv[1].split()))
for directory in sys.argv[2:]:
    predict, x = runpy.run_path(f"{directory}/predict.py")["predict"], np.load(f"{directory}.npy")
    options = {"stablehlo": "onnxruntime" in sys.argv[1]}
    np.save(f"{directory}-outputs.npy", np.concatenate([predict(x[:1], **options), predict(x[1:], **options)]))
"""


class CustomModule(nn.Module):
    """Uses sort, which has no ONNX translation, and len(x), which fails on a symbolic batch size."""

    defect: str = ""

    @nn.compact
    def __call__(self, x):
        if self.defect == "print":
            jax.debug.print("{}", x)
        x = x - x.mean(0) if self.defect == "batch_mean" else x
        return nn.Dense(3)(jnp.sort(x.reshape(len(x), -1)))


def fit(data, train=jd.fit, **settings):
    recipe = jd.Recipe(batch_size=24, epochs=2, validation=0).replace(settings)
    return train(recipe, data, devices=1, progress=False)


def fit_ensemble(recipe, data, **options):
    return jd.repeat(recipe, data, 2, **options)


@pytest.fixture(scope="module")
def cases():
    """Return (run, inputs) by case name."""
    images, table = jd.Dataset(IMAGES, NAMES), jd.Dataset(TABLE, NAMES)
    return {
        "images": (fit(images, model=[jd.Conv(4), jd.Pool(), jd.BatchNorm(), jd.Dropout(0.5)]), IMAGES),
        "bfloat16": (fit(images, model=[jd.Dense(8)], precision="bfloat16"), IMAGES),
        "binary": (fit(jd.Dataset(TABLE, np.arange(24) % 2 * 7 - 2), task="binary"), FEATURES),
        "regression": (fit(jd.Dataset(TABLE, 1000 + 30 * FEATURES[:, 0]), task="regression"), FEATURES),
        "study": (fit(table, fit_ensemble), FEATURES),
        "custom": (fit(table, model=CustomModule()), FEATURES),
    }


@pytest.fixture(scope="module")
def directories(cases, tmp_path_factory):
    root = tmp_path_factory.mktemp("exports")
    for name, (_, x) in cases.items():
        np.save(root / f"{name}.npy", x)
    return {name: jd.export(run, root / name) for name, (run, _) in cases.items()}


@pytest.mark.parametrize("missing_module", ["jax", "onnxruntime"])
def test_exported_model_matches_predict_without_jaxdigits(cases, directories, missing_module):
    names = [name for name in cases if name != "custom" or missing_module != "jax"]
    blocked = f"jaxdigits flax optax orbax onnx {missing_module}"
    subprocess.run(
        [sys.executable, "-I", "-c", STANDALONE_SCRIPT, blocked, *(directories[name] for name in names)], check=True
    )
    for name in names:
        expected, tolerance = jd.predict(*cases[name]).outputs, 0.02 if name == "bfloat16" else 1e-5
        np.testing.assert_allclose(np.load(f"{directories[name]}-outputs.npy"), expected, rtol=1e-6, atol=tolerance)


@pytest.mark.parametrize("name", ["images", "binary"])
def test_onnx_model_contains_labels_and_metadata(cases, directories, name):
    (run, x), path = cases[name], directories[name] / "model.onnx"
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    assert session.run(["label"], {"x": x})[0].tolist() == jd.predict(run, x).labels.tolist()
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert metadata["classes"] == list(run.classes)
    assert metadata["input"].get("columns") == (None if name == "images" else ["a", "b c", "d"])


def test_stablehlo_targets_three_platforms_without_local_paths(directories):
    content = (directories["images"] / "model.stablehlo").read_bytes()
    exported = jax.export.deserialize(bytearray(content))
    assert exported.platforms == ("cpu", "cuda", "tpu")
    assert "stablehlo.convolution" in exported.mlir_module()
    assert str(Path(jd.__file__).parent).encode() not in content


def test_safetensors_weights_reproduce_predictions(cases, directories):
    weights = load_file(directories["regression"] / "weights.safetensors")
    normalized = (FEATURES - weights["scaling.inputs.shift"]) / weights["scaling.inputs.scale"]
    outputs = (normalized @ weights["params.Dense_0.kernel"] + weights["params.Dense_0.bias"])[:, 0]
    values = outputs * weights["scaling.targets.scale"] + weights["scaling.targets.shift"]
    np.testing.assert_allclose(values, jd.predict(*cases["regression"]).labels, rtol=1e-6)
    second = load_file(directories["study"] / "weights.safetensors")["members.1.params.Dense_0.kernel"]
    np.testing.assert_array_equal(second, cases["study"][0].runs[1].weights.params["Dense_0"]["kernel"])


def test_export_omits_onnx_for_unsupported_primitive(cases, tmp_path, caplog):
    jd.export(cases["custom"][0], tmp_path)
    assert "no model.onnx, since the model uses sort" in caplog.text
    assert {path.name for path in tmp_path.glob("model.*")} == {"model.json", "model.stablehlo"}


@pytest.mark.parametrize(("defect", "message"), [("batch_mean", "rest of the batch"), ("print", "debug print")])
def test_export_rejects_unexportable_module(tmp_path, defect, message):
    run = fit(jd.Dataset(TABLE, NAMES), model=CustomModule(defect))
    with pytest.raises(jd.UserError, match=message):
        jd.export(run, tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_export_without_onnxruntime_writes_stablehlo_and_warns(cases, tmp_path, monkeypatch, caplog):
    run, x = cases["binary"]
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.delitem(sys.modules, "jaxdigits.exporting.onnx.model", raising=False)
    output_directory = jd.export(run, tmp_path / "export")
    assert not (output_directory / "model.onnx").exists()
    assert "no model.onnx" in caplog.text
    predict = runpy.run_path(str(output_directory / "predict.py"))["predict"]
    np.testing.assert_allclose(predict(x), jd.predict(run, x).outputs, atol=1e-5)


def test_export_rejects_gcs_output_directory(cases):
    with pytest.raises(jd.UserError, match=r"gs://bucket/export: .* must be a local directory"):
        jd.export(cases["binary"][0], "gs://bucket/export")


def test_export_rejects_invalid_arguments_and_missing_extra(cases, tmp_path, monkeypatch):
    with pytest.raises(jd.UserError, match="`out` is required"):
        jd.export(cases["binary"][0])
    with pytest.raises(jd.UserError, match=r"load\(path\)"):
        jd.export("runs/a")
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(jd.UserError, match="extra 'export'"):
        jd.export(cases["binary"][0], tmp_path)
