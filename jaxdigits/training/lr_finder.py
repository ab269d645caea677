"""Finding a learning rate from one short run in which the rate grows at every step."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Unpack

import numpy as np

from jaxdigits import plots
from jaxdigits.core.learner import Learner
from jaxdigits.core.memory import translate_oom_errors
from jaxdigits.core.prepare_data import prepare_splits
from jaxdigits.data import DataSource, load_data
from jaxdigits.distributed.devices import choose_mesh, get_devices
from jaxdigits.errors import UserError
from jaxdigits.recipes import presets
from jaxdigits.recipes.config import Recipe, RecipeSettings
from jaxdigits.training.transfer import build_runner
from jaxdigits.utils.filesystem import PathLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LEARNING_RATES = np.geomspace(1e-5, 100, 210, dtype=np.float32)
_WINDOW = 11  # steps over which the loss is smoothed
_DIVERGENCE_FACTOR = 4  # times the first loss
_SAFETY_FACTOR = 10  # at the lowest loss, training is already close to diverging


@dataclass(frozen=True, eq=False, repr=False)
class RateSearch:
    """The result of `find_rate`.

    Attributes:
        rates: The learning rates, up to the one at which training diverged.
        losses: The smoothed training loss at each.
    """

    rates: np.ndarray
    losses: np.ndarray

    @property
    def suggestion(self) -> float:
        """A tenth of the learning rate at which the loss was lowest."""
        return float(f"{self.rates[self.losses.argmin()] / _SAFETY_FACTOR:.2g}")

    def plot(self) -> "Figure":
        """Plot the loss against the learning rate."""
        return plots.rate_search(self.rates, self.losses, self.suggestion)

    def __repr__(self) -> str:
        return f"RateSearch(suggestion={self.suggestion:g})"


def find_rate(
    recipe: Recipe | PathLike,
    data: DataSource,
    *,
    target: str | None = None,
    platform: str | None = None,
    **settings: Unpack[RecipeSettings],
) -> RateSearch:
    """Run a learning-rate range test: about 200 steps, with a learning rate that grows at each.

    Args:
        recipe: A recipe's name, a TOML file or a `Recipe`, with a named optimizer.
        data: Anything that `load_data` takes. Only its training examples are used.
        target: A table's column to predict.
        platform: "cpu", "gpu" or "tpu". Defaults to JAX's default backend.
        **settings: Overrides of the recipe.

    Returns:
        The loss at each learning rate, and a suggestion for `optimizer.learning_rate`.

    Raises:
        UserError: The optimizer is a custom transformation, or the loss is never finite.
    """
    recipe = presets.recipe(recipe).replace(settings).replace(schedule=None, steps=len(_LEARNING_RATES))
    if "optimizer" in recipe.custom_objects:
        hint = "Pass optimizer='adam'."
        raise UserError(f"find_rate cannot set the learning rate of a custom Optax transformation. {hint}")
    devices = get_devices(platform)
    prepared = prepare_splits(recipe, load_data(data, target=target))
    learner = Learner(recipe, prepared.spec, scaling=prepared.scaling, platform=devices[0].platform)
    losses: list[float] = []
    with translate_oom_errors(recipe.batch_size):
        mesh = choose_mesh(devices, recipe.batch_size, learner.model)
        runner = build_runner(learner, mesh, prepared._replace(validation=None, test=None))
        for rate in _LEARNING_RATES:
            runner.replace_state(rate=rate)
            loss = runner.run_steps(runner.step + 1)["own_loss" if recipe.loss else "loss"]
            runner.reset_totals()
            max_loss = _DIVERGENCE_FACTOR * abs(max(losses[:_WINDOW])) if len(losses) > _WINDOW else math.inf
            if not math.isfinite(loss) or loss > max_loss:
                break
            losses.append(loss)
    if len(losses) < _WINDOW:
        raise UserError("The loss is not finite even at the lowest rates. Check the data for extreme values.")
    smoothed = np.convolve(losses, np.full(_WINDOW, 1 / _WINDOW), "valid")
    return RateSearch(_LEARNING_RATES[_WINDOW // 2 :][: len(smoothed)], smoothed)
