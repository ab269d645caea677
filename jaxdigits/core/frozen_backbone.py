"""A model with a frozen backbone, split in two: the backbone computes features, and the head is a tabular model."""

from dataclasses import replace

from jaxdigits.core.learner import Learner
from jaxdigits.core.train_state import Weights
from jaxdigits.models.protocol import Variables, infer_layer_shapes, merge_variables
from jaxdigits.preprocessing.input_spec import InputSpec
from jaxdigits.preprocessing.normalization import Affine


class Head:
    """The layers after the backbone of `full`, as a `learner` whose inputs are features."""

    def __init__(self, full: Learner) -> None:
        shapes = infer_layer_shapes(full.model)
        backbone_layer_count = len(full.model.backbone_layers)
        spec = replace(full.problem, inputs=InputSpec([*shapes.values()][backbone_layer_count - 1]))
        scaling = full.scaling._replace(inputs=Affine())
        self.learner = Learner(replace(full.recipe, backbone=None), spec, scaling=scaling, lowering=full.lowering)
        # Layers are numbered per class from the start of a model, so their names differ in the two.
        self._names = dict(zip([*shapes][backbone_layer_count:], infer_layer_shapes(self.learner.model), strict=True))

    def extract_weights(self, full: Weights) -> Weights:
        variables = _select_layers(full.variables, self._names)
        return Weights.from_variables(variables, full.scaling._replace(inputs=Affine()))

    def merge_weights(self, backbone: Weights, head: Weights) -> Weights:
        renamed = _select_layers(head.variables, {name: full_name for full_name, name in self._names.items()})
        scaling = head.scaling._replace(inputs=backbone.scaling.inputs)
        return Weights.from_variables(merge_variables(backbone.variables, renamed), scaling)


def extract_backbone_weights(learner: Learner, full: Weights) -> Weights:
    variables = _select_layers(full.variables, {name: name for name in learner.model.backbone_layers})
    return Weights.from_variables(variables, full.scaling._replace(targets=Affine()))


def _select_layers(variables: Variables, new_names: dict[str, str]) -> Variables:
    """Keep and rename the layers in `new_names`, and drop the collections that become empty."""
    selected = {
        collection: {new_names[name]: layer for name, layer in layers.items() if name in new_names}
        for collection, layers in variables.items()
    }
    return {collection: layers for collection, layers in selected.items() if layers}
