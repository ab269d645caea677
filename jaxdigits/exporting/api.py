"""`export`: writing a run or an ensemble as files that predict without jaxdigits."""

from collections.abc import Callable
from importlib.resources import files as package_files
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxdigits import __version__
from jaxdigits.checkpoint.schema import flatten_tree
from jaxdigits.core.learner import Learner
from jaxdigits.core.probes import require_same_model
from jaxdigits.errors import UserError, log
from jaxdigits.evaluation.overwriting import resolve_output_path
from jaxdigits.exporting.directory import check_output_directory, write_export
from jaxdigits.runs.run import Ensemble, Run, get_runs
from jaxdigits.utils.filesystem import PathLike, is_gcs_path
from jaxdigits.utils.hashing import compute_sha256
from jaxdigits.utils.optional_dependencies import import_optional

FORMAT_VERSION = 1
PLATFORMS = ("cpu", "cuda", "tpu")

_TEST_BATCH_SIZE = 3
_TRACEBACK_LIMIT_OPTION = "jax_traceback_in_locations_limit"

type PredictFn = Callable[[Array], Array]


def export(run: Run | Ensemble, out: PathLike | None = None, *, overwrite: bool = False) -> Path:
    """Export a model as StableHLO, ONNX and safetensors, with a `model.json` and a standalone `predict.py`.

    The exported model takes raw inputs with any batch size and computes in float32. If it cannot be translated to
    ONNX, `model.onnx` is omitted with a warning.

    Args:
        run: A run, or a study, which is exported as one model that averages the outputs of its runs.
        out: The local output directory. Defaults to `export/` in the run's directory.
        overwrite: Whether to replace an export of different weights. No other file is ever replaced.

    Returns:
        The output directory.

    Raises:
        UserError: If the `export` extra is not installed, if there is no local output directory or it contains
            other files, or if JAX cannot export the model.
    """
    for module in ("flatbuffers", "onnx", "safetensors"):
        import_optional(module, "export")
    from safetensors.numpy import save

    if not isinstance(run, Run | Ensemble):
        raise UserError(f"run must be a Run or a Study, got {type(run).__name__}. Open a directory with load(path).")
    directory = resolve_output_path(out, getattr(run, "path", None), "export")
    if is_gcs_path(directory):  # object storage cannot replace a directory atomically
        raise UserError(f"Cannot export to {directory}: `out` (--out) must be a local directory.")
    directory = directory.expanduser()
    runs = get_runs(run)
    weights = flatten_tree(runs[0].weights if len(runs) == 1 else {"members": [member.weights for member in runs]})
    metadata = _build_metadata(run, compute_sha256(weights))
    check_output_directory(directory, metadata["weights_sha256"], overwrite)

    with jax.default_device(jax.local_devices(backend="cpu")[0]):  # an accelerator's matmuls have lower precision
        files = _serialize_models(_build_predict_fn(runs), _make_test_batch(runs[0], metadata), metadata)
    files["weights.safetensors"] = save({name: np.asarray(array, order="C") for name, array in weights.items()})
    files["predict.py"] = (package_files(__package__) / "predict_script.py").read_bytes()
    check_output_directory(directory, metadata["weights_sha256"], overwrite)  # it may have changed during compilation
    write_export(directory, files, metadata)
    return directory


def _build_metadata(run: Run | Ensemble, weights_sha256: str) -> dict[str, Any]:
    """Return the contents of `model.json`, except for the file hashes."""
    inputs, classes = run.problem.inputs, run.classes
    is_image = len(inputs.shape) == 3
    # With a uint8 input, a runtime rejects float pixels in [0, 1], which the model would otherwise read as black.
    dtype = "uint8" if is_image and inputs.dtype == "uint8" else "float32"
    input_format: dict[str, Any] = {"columns": inputs.columns}
    if is_image:
        light_on_black = bool(inputs.framing and inputs.framing.light_on_black)
        input_format = {"range": [inputs.low, inputs.high], "resize": inputs.resize, "light_on_black": light_on_black}
    output = {"name": "probabilities", "shape": [len(classes)]} if classes else {"name": "prediction", "shape": []}
    return {
        "format": FORMAT_VERSION,
        "recipe": run.recipe.name,
        "task": run.recipe.task,
        "members": len(get_runs(run)),
        "classes": classes,
        "input": {"name": "x", "dtype": dtype, "shape": inputs.shape, **input_format},
        "output": output | {"dtype": "float32"},
        "weights_sha256": weights_sha256,
        "versions": {"jaxdigits": __version__, "jax": jax.__version__},
    }


def _build_predict_fn(runs: tuple[Run, ...]) -> PredictFn:
    """Return a float32 function from a batch of raw inputs to the mean of the runs' outputs."""
    learners = [Learner(run.recipe.replace(precision="float32"), run.problem, lowering="native") for run in runs]
    for learner, run in zip(learners, runs, strict=True):
        require_same_model(learner, run.weights, run.probes, "this run")

    def predict(x: Array) -> Array:
        first, *others = (learner.predict(run.weights, x) for learner, run in zip(learners, runs, strict=True))
        return sum(others, first) / len(runs)

    return predict


def _make_test_batch(run: Run, metadata: dict[str, Any]) -> np.ndarray:
    """Generate synthetic inputs with the mean and standard deviation of the training data."""
    inputs = run.problem.inputs
    normalized = np.random.default_rng(0).normal(size=(_TEST_BATCH_SIZE, *inputs.shape))
    batch = np.clip(run.weights.scaling.inputs.inverse_transform(normalized), inputs.low, inputs.high)
    return batch.astype(metadata["input"]["dtype"])


def _serialize_models(predict: PredictFn, test_batch: np.ndarray, metadata: dict[str, Any]) -> dict[str, bytes]:
    """Return the StableHLO and, if possible, the ONNX model by file name. Each is verified on `test_batch`."""

    def predict_example(x: Array) -> Array:
        """Under vmap, a module can call `len(x)`, which fails on a symbolic batch size."""
        return predict(x[None])[0]

    expected = np.asarray(jax.jit(predict)(test_batch))
    files = {"model.stablehlo": _serialize_stablehlo(jax.vmap(predict_example), test_batch)}
    actual = np.asarray(jax.export.deserialize(bytearray(files["model.stablehlo"])).call(test_batch))
    if not _is_close(actual, expected, 0.05):  # a custom module may compute in bfloat16
        reason = "its output for an example depends on the rest of the batch, or is NaN"
        hint = "A custom module must not use batch statistics outside training."
        raise UserError(f"Cannot export this model: {reason}. {hint}")
    try:
        import_optional("onnxruntime", "export")  # an ONNX model is written only after ONNX Runtime has verified it
    except UserError as error:
        log.warning("The export has model.stablehlo but no model.onnx. %s", error)
        return files
    from jaxdigits.exporting.onnx.model import run_onnx, serialize_onnx
    from jaxdigits.exporting.onnx.translation_rules import UnsupportedOperationError

    try:
        model = serialize_onnx(predict_example, metadata)
        if not _is_close(run_onnx(model, test_batch), expected, 1e-3):
            raise UnsupportedOperationError("operations whose results differ in ONNX Runtime")
        files["model.onnx"] = model
    except UnsupportedOperationError as error:
        log.warning("The export has no model.onnx, since the model uses %s. Use its model.stablehlo.", error)
    return files


def _serialize_stablehlo(predict: PredictFn, batch: np.ndarray) -> bytes:
    input_spec = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *batch.shape[1:]), batch.dtype)
    previous_limit = jax.config.values[_TRACEBACK_LIMIT_OPTION]
    jax.config.update(_TRACEBACK_LIMIT_OPTION, 0)  # keeps local file paths out of the model
    try:
        return bytes(jax.export.export(jax.jit(predict), platforms=PLATFORMS)(input_spec).serialize())
    except (NotImplementedError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise UserError(f"JAX cannot export this model ({reason}). Remove any callback or debug print.") from error
    finally:
        jax.config.update(_TRACEBACK_LIMIT_OPTION, previous_limit)


def _is_close(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    """Compare with a `tolerance` that is relative to the largest magnitude in `expected`."""
    return np.allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())
