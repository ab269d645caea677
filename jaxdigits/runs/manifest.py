"""The manifest, `run.json`, which identifies a run: its recipe, data, source run and environment."""

from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from jax.sharding import Mesh

from jaxdigits import __version__
from jaxdigits.checkpoint.run_directory import Manifest
from jaxdigits.checkpoint.schema import encode_value
from jaxdigits.core.data_spec import Examples
from jaxdigits.core.learner import Learner
from jaxdigits.core.prepare_data import PreparedSplits
from jaxdigits.core.probes import hash_optimizer_program
from jaxdigits.data import Dataset, compute_fingerprint
from jaxdigits.distributed.sharding import get_platform
from jaxdigits.recipes.applicability import find_inapplicable_settings
from jaxdigits.recipes.config import Recipe
from jaxdigits.recipes.custom_objects import CUSTOM_KEY, MissingCode, is_encoded_object
from jaxdigits.recipes.overrides import apply_overrides, diff_configs
from jaxdigits.recipes.presets import RECIPES

if TYPE_CHECKING:
    from jaxdigits.runs.run import Run

EXECUTION_SETTINGS = {"checkpoint_interval", "deterministic", "cuda_graph"}  # these do not define the result
RESUMABLE_CHANGES = {"epochs", "steps", *EXECUTION_SETTINGS}

_PACKAGES = ("jax", "flax", "optax", "orbax-checkpoint", "numpy")


def build_manifest(learner: Learner, mesh: Mesh, data_record: dict[str, Any], source_run: "Run | None") -> Manifest:
    has_custom_optimizer = "optimizer" in learner.recipe.custom_objects
    return {
        **encode_recipe(learner.recipe),
        "problem": encode_value(learner.problem),
        "data": data_record,
        "environment": describe_environment(learner, mesh),
        "init_sha256": source_run and source_run.weights_sha256,
        "optimizer_program_sha256": hash_optimizer_program(learner) if has_custom_optimizer else None,
    }


def describe_environment(learner: Learner, mesh: Mesh) -> dict[str, Any]:
    hardware = {"platform": get_platform(mesh), "devices": mesh.size, "device_kind": mesh.devices.flat[0].device_kind}
    versions = {"jaxdigits": __version__, **{name: version(name) for name in _PACKAGES}}
    return hardware | {"lowering": learner.lowering, "precision": learner.recipe.compute_dtype, "versions": versions}


def build_data_record(prepared: PreparedSplits, dataset: Dataset) -> dict[str, Any]:
    """Return the data's source, from which `report` reads it again, and each split's size and fingerprint."""
    splits = {"train": prepared.train, "validation": prepared.validation, "test": prepared.test}
    identities = {name: examples and identify_examples(examples) for name, examples in splits.items()}
    return {**dataset.origin, "splits": identities}


def identify_examples(examples: Examples) -> dict[str, Any]:
    return {"examples": len(examples.indices), "fingerprint": compute_fingerprint(examples.x, examples.y)}


def encode_recipe(recipe: Recipe) -> dict[str, Any]:
    return {"recipe": recipe.to_dict(), "explicit_settings": sorted(recipe.explicit_settings)}


def decode_recipe(record: dict[str, Any]) -> tuple[Recipe, dict[str, Any]]:
    """Invert `encode_recipe`. Return the recipe without its top-level custom objects, and their descriptions.

    A custom function inside a component, such as `augment.custom`, becomes `MissingCode`.
    """
    custom = {key: value for key, value in record["recipe"].items() if is_encoded_object(value)}
    settings = {key: value for key, value in record["recipe"].items() if key not in custom}
    for component in ("augment", "schedule"):
        for name, value in settings[component].items():
            if is_encoded_object(value):
                settings[f"{component}.{name}"] = MissingCode(f"{component}.{name}", value[CUSTOM_KEY])
    recipe = Recipe().replace(settings)
    if (keys := record.get("explicit_settings")) is None:
        # jaxdigits 0.1.0 did not record them. Take those that differ from the named recipe's and that took effect.
        shape = tuple(record["problem"]["inputs"]["shape"]) if "problem" in record else ()
        keys = {key for key, *_ in diff_configs(RECIPES.get(recipe.name, Recipe()).to_dict(), recipe.to_dict())}
        keys -= {key for key, _ in find_inapplicable_settings(recipe, shape)}
        keys -= {"image_size"} if recipe.image_size != shape[:2] else set()
        keys = keys - ({"precision", "initialiser"} if "model" in custom else set()) | custom.keys()
    return recipe.with_explicit_settings(keys), custom


def get_stored_settings(record: dict[str, Any]) -> dict[str, Any]:
    """Return the stored recipe as JSON data, with the default of each setting that is newer than the run."""
    recipe, custom = decode_recipe(record)
    return recipe.to_dict() | custom


def restore_recipe(record: dict[str, Any], requested: Recipe) -> Recipe:
    """Return the recipe to resume with, so that a run resumes even if its named recipe or a default has changed.

    That is the stored recipe, with the `RESUMABLE_CHANGES` and the custom code of `requested`. If the two differ in
    another setting that the user gave, then or now, it is `requested`, for the caller to reject.
    """
    stored, _ = decode_recipe(record)
    differences = diff_configs(get_stored_settings(record), requested.to_dict())
    values = {key: value for key, _, value in differences if not key.endswith(f".{CUSTOM_KEY}")}
    explicit_keys = [key for key in values if key == "name" or stored.is_explicit(key) or requested.is_explicit(key)]
    changes = {key: values[key] for key in explicit_keys}
    switches_length_unit = "steps" in changes and None in (stored.steps, requested.steps)
    if changes.keys() - RESUMABLE_CHANGES or switches_length_unit:
        return requested
    restored = apply_overrides(stored, changes | requested.custom_objects)
    return restored.with_explicit_settings(stored.explicit_settings | changes.keys())
