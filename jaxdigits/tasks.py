"""A task owns the encoding of targets, the loss, the metric, the decoding of outputs and their ensembling.

On the device, `outputs` is (N, output_dim), `targets` is (N,), and results have one value for each example. A
classifier's `targets` may also be (N, K) probabilities.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxdigits.data import Classes, encode_labels, find_classes
from jaxdigits.errors import UserError, log
from jaxdigits.preprocessing.normalization import Affine, ScalingName, fit_affine

TaskName = Literal["multiclass", "binary", "regression"]
RegressionLoss = Literal["mse", "mae"]

MAX_CLASSES = 50_000
_MANY_CLASSES = 20
_MAX_UNSCALED_TARGET = 100  # weights that start near zero do not reach larger outputs in a typical run


class Task(Protocol):
    metric_name: ClassVar[str]
    metric_sign: ClassVar[int]  # 1 if lower is better, -1 if higher is
    target_dtype: ClassVar[type]

    @property
    def output_dim(self) -> int: ...

    def encode_targets(self, labels: np.ndarray, source: str) -> np.ndarray:
        """Convert the user's labels to targets. `source` names their file in errors."""

    def fit_target_scaling(self, scaling: ScalingName, targets: np.ndarray, indices: np.ndarray) -> Affine: ...

    def compute_losses(self, outputs: Array, targets: Array, scaling: Affine, smoothing: float = 0) -> Array: ...

    def compute_metric(self, outputs: Array, targets: Array, scaling: Affine) -> Array: ...

    def compute_predictions(self, outputs: Array, scaling: Affine) -> Array:
        """Return (N, K) class probabilities, or (N,) values in the targets' units."""

    def get_loss_inputs(self, outputs: Array, scaling: Affine) -> Array:
        """Return the first argument of a custom loss or metric: logits, or values in the targets' units."""

    def compute_ensemble_losses(
        self, member_losses: np.ndarray, mean_predictions: np.ndarray, targets: np.ndarray, scaling: Affine
    ) -> np.ndarray:
        """Return the losses of `mean_predictions`, given the (members, N) losses of the predictions in the mean."""


@dataclass(frozen=True)
class Multiclass:
    classes: Classes

    metric_name: ClassVar[str] = "accuracy"
    metric_sign: ClassVar[int] = -1
    target_dtype: ClassVar[type] = np.int32

    @property
    def output_dim(self) -> int:
        return len(self.classes)

    def encode_targets(self, labels: np.ndarray, source: str) -> np.ndarray:
        return encode_labels(labels, self.classes, source)

    def fit_target_scaling(self, scaling: ScalingName, targets: np.ndarray, indices: np.ndarray) -> Affine:
        return Affine()

    def compute_losses(self, outputs: Array, targets: Array, scaling: Affine, smoothing: float = 0) -> Array:
        """Compiled code cannot raise, so a class index out of range gives NaN."""
        if targets.ndim == 2:
            return self._compute_cross_entropy(outputs, targets, smoothing)
        is_valid = (targets >= 0) & (targets < len(self.classes))
        return jnp.where(is_valid, self._compute_cross_entropy(outputs, targets, smoothing), jnp.nan)

    def compute_metric(self, outputs: Array, targets: Array, scaling: Affine) -> Array:
        """For soft labels, this is the probability that they give to the predicted class."""
        predicted = self._predict_classes(outputs)
        if targets.ndim == 2:
            return (jax.nn.one_hot(predicted, len(self.classes)) * targets).sum(-1)
        return predicted == targets

    def compute_predictions(self, outputs: Array, scaling: Affine) -> Array:
        return jax.nn.softmax(outputs)

    def get_loss_inputs(self, outputs: Array, scaling: Affine) -> Array:
        return outputs

    def compute_ensemble_losses(
        self, member_losses: np.ndarray, mean_predictions: np.ndarray, targets: np.ndarray, scaling: Affine
    ) -> np.ndarray:
        """Average the likelihoods in log space, where they do not underflow."""
        return np.log(len(member_losses)) - np.logaddexp.reduce(-member_losses.astype(np.float64))

    def _predict_classes(self, outputs: Array) -> Array:
        return outputs.argmax(-1)

    def _compute_cross_entropy(self, outputs: Array, targets: Array, smoothing: float) -> Array:
        probabilities = targets if targets.ndim == 2 else jax.nn.one_hot(targets, self.output_dim, dtype=outputs.dtype)
        return optax.softmax_cross_entropy(outputs, optax.smooth_labels(probabilities, smoothing))


class Binary(Multiclass):
    """Two classes with one logit, that of the second."""

    output_dim = 1

    def compute_predictions(self, outputs: Array, scaling: Affine) -> Array:
        return jax.nn.sigmoid(jnp.concatenate([-outputs, outputs], axis=1))

    def get_loss_inputs(self, outputs: Array, scaling: Affine) -> Array:
        return outputs[:, 0]

    def _predict_classes(self, outputs: Array) -> Array:
        return (outputs[:, 0] > 0).astype(jnp.int32)

    def _compute_cross_entropy(self, outputs: Array, targets: Array, smoothing: float) -> Array:
        positive = targets[:, 1] if targets.ndim == 2 else targets
        return optax.sigmoid_binary_cross_entropy(outputs[:, 0], positive * (1 - smoothing) + smoothing / 2)


@dataclass(frozen=True)
class Regression:
    """The model predicts normalized targets, and the loss is on that scale."""

    loss_name: RegressionLoss

    output_dim: ClassVar[int] = 1
    metric_name: ClassVar[str] = "mae"
    metric_sign: ClassVar[int] = 1
    target_dtype: ClassVar[type] = np.float32

    def encode_targets(self, labels: np.ndarray, source: str) -> np.ndarray:
        if labels.ndim != 1 or labels.dtype.kind not in "buif":
            raise UserError(f"Regression needs one number a row, but the first target in {source} is {labels[0]!s}.")
        return labels.astype(np.float32)

    def fit_target_scaling(self, scaling: ScalingName, targets: np.ndarray, indices: np.ndarray) -> Affine:
        if scaling == "none" and (largest := abs(targets).max()) > _MAX_UNSCALED_TARGET:
            log.warning("Targets as large as %g are hard to learn unscaled. Set scaling=standardise.", largest)
        return fit_affine("none" if scaling == "none" else "standardise", targets, indices)

    def compute_losses(self, outputs: Array, targets: Array, scaling: Affine, smoothing: float = 0) -> Array:
        errors = outputs[:, 0] - scaling.transform(targets)
        return abs(errors) if self.loss_name == "mae" else errors**2

    def compute_metric(self, outputs: Array, targets: Array, scaling: Affine) -> Array:
        return abs(self.compute_predictions(outputs, scaling) - targets)

    def compute_predictions(self, outputs: Array, scaling: Affine) -> Array:
        return scaling.inverse_transform(outputs[:, 0])

    get_loss_inputs = compute_predictions

    def compute_ensemble_losses(
        self, member_losses: np.ndarray, mean_predictions: np.ndarray, targets: np.ndarray, scaling: Affine
    ) -> np.ndarray:
        outputs = scaling.transform(jnp.asarray(mean_predictions))[:, None]
        return np.asarray(self.compute_losses(outputs, jnp.asarray(targets), scaling))


def build_task(name: TaskName, classes: Classes | None, regression_loss: RegressionLoss) -> Task:
    if name == "regression" or classes is None:
        return Regression(regression_loss)
    return Binary(classes) if name == "binary" else Multiclass(classes)


def infer_classes(name: TaskName, labels: np.ndarray, source: str, inherited: Classes | None = None) -> Classes | None:
    """Return the classes of `labels`, or `inherited` if that contains them all. A regression has none."""
    if name == "regression":
        return None
    classes = find_classes(labels, source)
    if inherited and set(classes) <= set(inherited):
        classes = inherited
    if len(classes) == 1:
        raise UserError(f"Every label in {source} is {classes[0]!r}. A classifier needs two classes or more.")
    if len(classes) > MAX_CLASSES:
        counts = f"{len(classes):,} different labels, and the limit is {MAX_CLASSES:,} classes"
        raise UserError(f"{source} has {counts}. To predict numbers, set task=regression.")
    if name == "binary" and len(classes) != 2:
        raise UserError(f"task=binary needs 2 classes, but {source} has {len(classes)}. Set task=multiclass.")
    if isinstance(classes[0], int) and len(classes) > max(_MANY_CLASSES, len(labels) / 10):
        numbers = f"{len(classes)} different numbers among the {len(labels)} labels of {source}"
        log.warning("Treating the %s as classes. If they are continuous, set task=regression.", numbers)
    return classes
