"""Deciding which stored run a call resumes, and rejecting a call that differs from it."""

import json

from jaxdigits.checkpoint.run_directory import Manifest, RunDirectory, StoredRun
from jaxdigits.core.learner import Learner
from jaxdigits.core.probes import compile_probes, find_changed_code
from jaxdigits.errors import UserError
from jaxdigits.recipes.config import Recipe
from jaxdigits.recipes.custom_objects import CUSTOM_KEY
from jaxdigits.recipes.overrides import diff_configs
from jaxdigits.runs.manifest import EXECUTION_SETTINGS, RESUMABLE_CHANGES, get_stored_settings, restore_recipe
from jaxdigits.runs.persistence import decode_run, has_training_state

_WARM_START_HINT = "start a new run from its weights with `init` (--init)"
_NEW_RUN_HINT = "choose another directory, or overwrite (--overwrite)"


def select_recipe(directory: RunDirectory, requested: Recipe) -> Recipe:
    """Return the recipe to resume with: that of an unfinished overwrite or of the run, if `requested` matches one."""
    manifests = (directory.read_replacement(), directory.read_manifest()) if directory.contains_run else ()
    restored = (restore_recipe(manifest, requested) for manifest in manifests if manifest)
    return next((recipe for recipe in restored if recipe is not requested), requested)


def select_stored_run(directory: RunDirectory, requested: Manifest) -> StoredRun | None:
    """Return an unfinished overwrite, unless only the previous run is `requested`. None means start at step 0."""

    def identify(manifest: Manifest) -> list[object]:
        settings = get_stored_settings(manifest) | dict.fromkeys(EXECUTION_SETTINGS)
        return [settings, manifest["data"]["splits"]["train"], manifest["init_sha256"]]

    if not directory.contains_run:
        return None
    if replacement := directory.read_replacement():
        has_checkpoint = bool(directory.list_checkpoints(replacement))
        key = identify(requested)
        if identify(replacement) == key or (has_checkpoint and identify(directory.read_manifest()) != key):
            return directory.read(replacement) if has_checkpoint else None
    return directory.read()


def require_same_run(stored: StoredRun, requested: Manifest, learner: Learner) -> None:
    """Raise `UserError` unless the steps so far would have been the same under `requested`."""
    if not has_training_state(stored):
        hint = f"Open it with `load`, {_WARM_START_HINT}, {_NEW_RUN_HINT}."
        raise UserError(f"Cannot resume {stored.path}: Run.save wrote it, so it has no optimizer state. {hint}")
    changes = {key: pair for key, *pair in diff_configs(get_stored_settings(stored.manifest), requested["recipe"])}
    changes = {key: pair for key, pair in changes.items() if key not in EXECUTION_SETTINGS}
    if not _has_same_libraries(stored.manifest, requested):  # the repr of a custom object depends on them
        changes = {key: pair for key, pair in changes.items() if not key.endswith(f".{CUSTOM_KEY}") or None in pair}
    text = "; ".join(f"{key} was {json.dumps(old)}, now {json.dumps(new)}" for key, (old, new) in changes.items())
    if changes.keys() - RESUMABLE_CHANGES or None in changes.get("steps", ()):
        raise UserError(f"Cannot resume {stored.path} with another recipe: {text}. Revert that, {_NEW_RUN_HINT}.")
    _require_same_source_run(stored, requested)
    _require_same_data(stored, requested)
    _require_same_code(stored, requested, learner)
    if changes and learner.recipe.schedule.depends_on_length:
        reason = f"its {learner.recipe.schedule.name} schedule depends on it"
        raise UserError(f"Cannot change the length of {stored.path} ({text}): {reason}. Instead, {_WARM_START_HINT}.")
    if (total := learner.step_counts.total) < (step := stored.checkpoint.metadata["steps"]):
        raise UserError(f"Cannot shorten {stored.path} to {total:,} steps: it is already at step {step:,}.")


def _require_same_source_run(stored: StoredRun, requested: Manifest) -> None:
    hashes = stored.manifest["init_sha256"], requested["init_sha256"]
    if hashes[0] != hashes[1]:
        old, new = (f"the run with weights_sha256 {each[:12]}" if each else "none" for each in hashes)
        hint = f"Pass the same one, {_NEW_RUN_HINT}."
        raise UserError(f"Cannot resume {stored.path} with another `init` (--init): it was {old}, now {new}. {hint}")


def _require_same_data(stored: StoredRun, requested: Manifest) -> None:
    """The data's location and its test split do not affect training, so they may change."""

    def identify_data(manifest: Manifest) -> dict[str, object]:
        return manifest["data"]["splits"] | {"test": None, "classes": list(manifest["problem"]["classes"] or ())}

    for key, old, new in diff_configs(identify_data(stored.manifest), identify_data(requested)):
        hint = f"Pass the same data, or {_WARM_START_HINT}."
        raise UserError(f"Cannot resume {stored.path} on other data: {key} was {old}, now {new}. {hint}")


def _require_same_code(stored: StoredRun, requested: Manifest, learner: Learner) -> None:
    run, key = decode_run(stored, learner), "optimizer_program_sha256"
    changed = [*find_changed_code(run.probes, compile_probes(learner, run.weights)(run.weights))] if run.probes else []
    if _has_same_libraries(stored.manifest, requested) and stored.manifest.get(key) not in (None, requested[key]):
        changed.append("optimizer")
    if changed:
        hint = f"Restore the code and the globals that it reads, {_WARM_START_HINT}, {_NEW_RUN_HINT}."
        change = f"another {changed[0]}: its code computes other values than before"
        raise UserError(f"Cannot resume {stored.path} with {change}. {hint}")


def _has_same_libraries(stored: Manifest, requested: Manifest) -> bool:
    old, new = (manifest["environment"]["versions"] for manifest in (stored, requested))
    return all(old[name] == new[name] for name in ("jaxdigits", "jax", "flax", "optax"))
