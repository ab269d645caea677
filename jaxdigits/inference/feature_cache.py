"""A frozen backbone's features, computed once for each image and shared by all epochs, seeds and folds in a process."""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding

from jaxdigits.backends.compiler_options import get_compiler_options
from jaxdigits.core.data_spec import Examples
from jaxdigits.core.learner import Learner
from jaxdigits.core.train_state import Weights
from jaxdigits.data import hash_examples
from jaxdigits.distributed import sharding
from jaxdigits.distributed.multihost import all_reduce_max
from jaxdigits.distributed.sharding import REPLICATED, STEP_BATCH_SHARDED, get_platform
from jaxdigits.layers import Shape
from jaxdigits.layers.graph import infer_shapes
from jaxdigits.models.sequential import Network
from jaxdigits.utils.progress import ProgressBar

_MAX_BATCH_SIZE = 64  # on each device
# Each call maps its scratch memory and transforms the kernels again, so it takes several batches. These bound a call's
# duration, for progress and Ctrl-C, and its input size on each device.
_CALL_SECONDS, _MAX_BATCHES_PER_CALL, _MAX_CALL_BYTES = 4.0, 8, 2**26
_MAX_CACHED_ELEMENTS = 2**27

_feature_cache: dict[tuple[str, int], np.ndarray] = {}  # by the hashes of the backbone and the image
_cache_lock = threading.Lock()


class FeatureExtractor:
    """Applies the backbone of `learner` with the NumPy weights `backbone`."""

    def __init__(self, learner: Learner, backbone: Weights, mesh: Mesh, batch_size: int | None = None) -> None:
        recipe = learner.recipe
        assert recipe.backbone
        self._network = Network(recipe.backbone.layers, lowering=learner.lowering, precision=recipe.compute_dtype)
        self._weights, self._mesh, self._shape = backbone, mesh, learner.model.input_shape
        self._batch_size = max(1, min(_MAX_BATCH_SIZE, batch_size or recipe.batch_size)) * mesh.size
        self.compile_seconds = 0.0
        key = xxhash.xxh3_128(repr((recipe.compute_dtype, get_platform(mesh), self._shape)).encode())
        for leaf in jax.tree.leaves(backbone):
            key.update(np.ascontiguousarray(leaf).view(np.uint8).data)
        self._key = key.hexdigest()

    def __call__(self, splits: Sequence[Examples], *, progress: bool = False) -> list[Examples]:
        """Return the examples of each split, in order, with features in place of images."""
        with _cache_lock:
            keys = [[(self._key, image) for image in hash_examples(x)[indices].tolist()] for x, _, indices in splits]
            pairs = (
                zip(split_keys, split.indices, strict=True) for split_keys, split in zip(keys, splits, strict=True)
            )
            missing = [{key: index for key, index in each if key not in _feature_cache} for each in pairs]
            self._populate_cache(splits, missing, progress)
            tables = [np.stack([_feature_cache[key] for key in split_keys]) for split_keys in keys]
            if len(_feature_cache) * tables[0].shape[1] > _MAX_CACHED_ELEMENTS:
                _feature_cache.clear()
        return [Examples(x, y[indices], np.arange(len(x))) for x, (_, y, indices) in zip(tables, splits, strict=True)]

    def _populate_cache(self, splits: Sequence[Examples], missing: list[dict[Any, int]], progress: bool) -> None:
        total, count, start_time = sum(map(len, missing)), 0, time.perf_counter()
        is_visible = progress and total > 0 and jax.process_index() == 0
        with ProgressBar(f"Computing the backbone's features of {total:,} images", total, enabled=is_visible) as bar:
            for split, indices in zip(splits, missing, strict=True):
                keys = iter(indices)
                for features in self._compute_features(split.x, np.array([*indices.values()])) if indices else ():
                    _feature_cache.update({next(keys): row for row in features})
                    count += len(features)
                    bar.update(count, {}, count / (time.perf_counter() - start_time - self.compile_seconds), 1)

    def _compute_features(self, x: np.ndarray, indices: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the features of `x[indices]`, one call's output at a time."""
        mesh, batch_size = self._mesh, self._batch_size
        capacity = min(_MAX_BATCHES_PER_CALL, max(1, _MAX_CALL_BYTES * mesh.size // (batch_size * x[0].nbytes)))
        weights, start_time = sharding.put_on_mesh(self._weights, mesh), time.perf_counter()
        batches = jax.ShapeDtypeStruct((capacity, batch_size, x[0].size), x.dtype)
        images = sharding.make_abstract_arrays(batches, mesh, STEP_BATCH_SHARDED)
        executable = _jit_backbone(self._network, self._shape, mesh).lower(weights, images, np.int32(0)).compile()
        self.compile_seconds += time.perf_counter() - start_time
        batch_count = 2
        while len(indices):
            start_time, count = time.perf_counter(), min(min(batch_count, capacity) * batch_size, len(indices))
            batch_count = math.ceil(count / batch_size)
            batch_indices = np.resize(indices[:count], (capacity, batch_size))
            images = sharding.gather_to_mesh(x, batch_indices, mesh, STEP_BATCH_SHARDED)
            features = sharding.copy_to_host(executable(weights, images, np.int32(batch_count)))
            seconds = time.perf_counter() - start_time
            batch_count = all_reduce_max(max(1, round(batch_count * _CALL_SECONDS / seconds)))
            indices = indices[count:]
            yield features.reshape(capacity * batch_size, -1)[:count].copy()


@lru_cache(maxsize=4)
def _jit_backbone(network: Network, shape: Shape, mesh: Mesh) -> Any:
    def compute_features(weights: Weights, images: Array, batch_count: Array) -> Array:
        """Process the first `batch_count` batches of `images`, which is (batches, examples, elements)."""

        def process_batch(index: Array, features: Array) -> Array:
            x = weights.scaling.inputs.transform(images[index].reshape(-1, *shape))
            return features.at[index].set(network.apply(weights.variables, x))

        feature_shape = infer_shapes(network.layers, shape)[-1].output_shape
        return lax.fori_loop(0, batch_count, process_batch, jnp.zeros((*images.shape[:2], *feature_shape), jnp.float32))

    specs = REPLICATED, STEP_BATCH_SHARDED, REPLICATED
    mapped = jax.shard_map(compute_features, mesh=mesh, in_specs=specs, out_specs=STEP_BATCH_SHARDED, check_vma=False)
    options = get_compiler_options(get_platform(mesh))
    return jax.jit(mapped, out_shardings=NamedSharding(mesh, REPLICATED), compiler_options=options)
