"""Ahead-of-time compilation: in parallel, outside the timed work, and cached within the process."""

from collections.abc import Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jax.sharding import Mesh

from jaxdigits import prng
from jaxdigits.core.compiled_steps import CompiledSteps
from jaxdigits.core.learner import Learner
from jaxdigits.layers.graph import walk_nodes
from jaxdigits.models.sequential import SequentialModel

_compiler_pool = ThreadPoolExecutor(3, "jaxdigits-compile")


@dataclass(frozen=True)
class _Cached[T]:
    """An argument that `lru_cache` compares by `key` alone."""

    key: Hashable
    value: T = field(compare=False)


def get_compiled_steps(learner: Learner, mesh: Mesh) -> CompiledSteps:
    """Return steps that are shared by learners which differ only in seed, learning rate, scaling or epoch count."""
    if learner.has_custom_code:
        return CompiledSteps(learner, mesh)  # traced again, since its globals may have changed
    return _build_compiled_steps(_Cached(compute_program_key(learner), learner), mesh)


def compute_program_key(learner: Learner) -> Hashable:
    """Return a key that is equal for learners with the same programs, as long as custom code is not edited."""
    recipe, step_counts = learner.recipe, learner.step_counts
    ignored = dict.fromkeys(("seed", "split_seed", "epochs", "steps", "checkpoint_interval"))
    settings: dict[str, Any] = recipe.to_dict() | ignored
    settings["optimizer"]["learning_rate"] = None
    lengths = step_counts.per_epoch, recipe.schedule.depends_on_length and step_counts.total
    nodes = walk_nodes(learner.model.nodes) if isinstance(learner.model, SequentialModel) else ()
    code = *map(id, recipe.custom_objects.values()), *(type(node.layer) for node in nodes)  # classes may share a kind
    return repr(settings), lengths, code, learner.model.input_shape, learner.task.output_dim, learner.lowering


def start_compiling(traced: jax.stages.Traced, steps: CompiledSteps | None = None) -> Future[jax.stages.Compiled]:
    """Compile `traced`, one of `steps`, in the background. Custom code is cached by its program and constants."""
    lowered = traced.lower()
    # JAX caches the former while `steps` lives. The Python function of a host callback is not part of the program.
    if (steps and not steps.has_custom_code) or "callback" in lowered.as_text():
        return _compiler_pool.submit(lowered.compile)
    key = hash_program(traced), repr(traced.args_info), lowered.out_tree, steps and steps.mesh
    return _compiler_pool.submit(_compile, _Cached(key, lowered))


def hash_program(traced: jax.stages.Traced, platform: str | None = None) -> str:
    """Hash the StableHLO of `traced` and its constants, the large ones of which JAX passes as hidden arguments."""
    result = xxhash.xxh3_128(traced.lower(lowering_platforms=(platform,) if platform else None).as_text().encode())
    for constant in _find_constants(traced.jaxpr):
        result.update(np.asarray(prng.unwrap_keys(jnp.asarray(constant))).tobytes())
    return result.hexdigest()


def _find_constants(jaxpr: Any) -> Iterator[Any]:
    """Yield the arrays that `jaxpr` and the jaxprs nested in it close over."""
    yield from getattr(jaxpr, "consts", ())
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    for variable in chain(inner.outvars, *(equation.invars for equation in inner.eqns)):
        if isinstance(variable, Literal) and np.ndim(variable.val):
            yield variable.val
    for parameter in jax.tree.leaves([equation.params for equation in inner.eqns]):
        if isinstance(parameter, Jaxpr | ClosedJaxpr):
            yield from _find_constants(parameter)


@lru_cache(maxsize=16)
def _build_compiled_steps(learner: _Cached[Learner], mesh: Mesh) -> CompiledSteps:
    return CompiledSteps(learner.value, mesh)


@lru_cache(maxsize=48)
def _compile(lowered: _Cached[jax.stages.Lowered]) -> jax.stages.Compiled:
    return lowered.value.compile()
