"""`summary`: the output shape, parameter count and FLOPs of each layer of a model."""

from jaxdigits.core.builders import build_model
from jaxdigits.core.data_spec import make_default_spec
from jaxdigits.core.prepare_data import prepare_splits
from jaxdigits.data import DataSource, load_data
from jaxdigits.models.summary_table import LayerRow, Summary
from jaxdigits.recipes import presets
from jaxdigits.recipes.config import Recipe
from jaxdigits.runs.run import Ensemble, Run
from jaxdigits.utils.filesystem import PathLike


def summary(source: Run | Ensemble | Recipe | PathLike, data: DataSource | None = None) -> Summary:
    """List a model's layers with their output shapes, parameter counts and forward-pass FLOPs for one example.

    Args:
        source: A run, a study, a recipe, a recipe's name or the path of a recipe file.
        data: For a recipe, the data that determines the input shape and the number of classes. Defaults to the
            recipe's `usual_shape` and `usual_classes`.

    Returns:
        A `Summary`, which prints as a table and has the totals `parameters` and `flops`.

    Raises:
        UserError: If the recipe is unknown or invalid, or `data` cannot be read or does not fit it.
    """
    if isinstance(source, Run | Ensemble):
        recipe, spec = source.recipe, source.problem
    else:
        recipe = presets.recipe(source)
        spec = make_default_spec(recipe) if data is None else prepare_splits(recipe, load_data(data)).spec
    model = build_model(recipe, spec.inputs.shape, spec.build_task(recipe).output_dim)
    return Summary(recipe.name, (LayerRow("Input", model.input_shape, 0, 0), *model.summarize_layers()))
