"""Transfer learning: initializing a pretrained backbone, and training only the head when the features are fixed."""

from jax.sharding import Mesh

from jaxdigits.core.data_spec import Examples
from jaxdigits.core.frozen_backbone import Head, extract_backbone_weights
from jaxdigits.core.learner import Learner
from jaxdigits.core.prepare_data import PreparedSplits
from jaxdigits.core.train_state import Weights
from jaxdigits.inference.batch_evaluator import BatchEvaluator
from jaxdigits.inference.feature_cache import FeatureExtractor
from jaxdigits.models.protocol import merge_variables
from jaxdigits.models.timm_weights import load_backbone_variables
from jaxdigits.training.model_stack import ModelStack
from jaxdigits.training.step_runner import StepRunner


def build_runner(
    learner: Learner,
    mesh: Mesh,
    prepared: PreparedSplits,
    initial: Weights | None = None,
    *,
    progress: bool = False,
    stack: ModelStack | None = None,
) -> StepRunner:
    """Return a runner at step 0. A backbone has the weights of `initial`, else its pretrained ones."""
    if not learner.recipe.backbone:
        return StepRunner(learner, mesh, prepared.train, prepared.validation, stack)
    backbone = extract_backbone_weights(learner, initial or _load_pretrained_weights(learner))
    if learner.recipe.has_fixed_features:
        return _HeadRunner(learner, mesh, prepared, backbone, progress, stack)
    runner = StepRunner(learner, mesh, prepared.train, prepared.validation, stack)
    variables = merge_variables(runner.get_weights().variables, backbone.variables)
    runner.set_weights(Weights.from_variables(variables, learner.scaling))
    return runner


def precompute_features(learner: Learner, mesh: Mesh, prepared: PreparedSplits, *, progress: bool) -> None:
    """Fill the feature cache on all devices, ahead of several runs that each have one device and no progress bar."""
    if learner.recipe.has_fixed_features:
        backbone = extract_backbone_weights(learner, _load_pretrained_weights(learner))
        FeatureExtractor(learner, backbone, mesh)(_list_splits(prepared), progress=progress)


class _HeadRunner(StepRunner):
    """Trains the head on cached features, but takes and returns the weights of the full model."""

    def __init__(
        self,
        learner: Learner,
        mesh: Mesh,
        prepared: PreparedSplits,
        backbone: Weights,
        progress: bool,
        stack: ModelStack | None,
    ) -> None:
        self._head, self._backbone, self._extractor = Head(learner), backbone, FeatureExtractor(learner, backbone, mesh)
        train, *held_out = self._extractor(_list_splits(prepared), progress=progress)
        super().__init__(self._head.learner, mesh, train, prepared.validation and held_out[0], stack)
        self.compile_seconds += self._extractor.compile_seconds

    def get_weights(self, weights: Weights | None = None) -> Weights:
        return self._head.merge_weights(self._backbone, super().get_weights(weights))

    def set_weights(self, weights: Weights) -> None:
        super().set_weights(self._head.extract_weights(weights))

    def prepare_eval_weights(self, weights: Weights) -> Weights:
        return super().prepare_eval_weights(self._head.extract_weights(weights))

    def build_evaluator(self, examples: Examples) -> BatchEvaluator:
        return super().build_evaluator(*self._extractor([examples]))


def _load_pretrained_weights(learner: Learner) -> Weights:
    assert learner.recipe.backbone
    variables = load_backbone_variables(learner.recipe.backbone, learner.model.input_shape[-1])
    return Weights.from_variables(variables, learner.scaling)


def _list_splits(prepared: PreparedSplits) -> list[Examples]:
    return [split for split in (prepared.train, prepared.validation, prepared.test) if split]
