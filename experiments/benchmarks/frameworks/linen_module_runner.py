"""The `architectures` as stock Linen modules, in the training loop of `fit` and in a plain jitted loop."""

from functools import partial

import flax.linen as nn
import jax
import numpy as np
import optax

import jaxdigits as jd
from frameworks.architectures import ARCHITECTURES, BATCH_SIZE, CLASS_COUNT
from frameworks.timing import make_step_benchmark, time_call
from jaxdigits.core.data_spec import Examples, make_default_spec
from jaxdigits.distributed.devices import choose_mesh, get_devices
from jaxdigits.training.step_runner import StepRunner


class LinenOps:
    gelu, silu = staticmethod(nn.gelu), staticmethod(nn.silu)

    def __init__(self, train):
        self._train = train

    def conv(self, x, width, size, stride=1, groups=1):
        return nn.Conv(width, (size, size), stride, size // 2, feature_group_count=groups, use_bias=False)(x)

    def batch_norm(self, x):
        return nn.BatchNorm(use_running_average=not self._train)(x)

    def max_pool(self, x, size, stride):
        return nn.max_pool(x, (size, size), (stride, stride), [((size - 1) // 2,) * 2] * 2)

    def average_pool(self, x, size):
        return nn.avg_pool(x, (size, size), (size, size))

    def average_pixels(self, x):
        return x.mean((1, 2))

    def embed_patches(self, x, width, size):
        return nn.Conv(width, (size, size), size, "VALID")(x).reshape(len(x), -1, width)

    def add_positions(self, x):
        return x + nn.Embed(*x.shape[1:]).embedding

    def attend(self, x, head_count):
        return nn.MultiHeadDotProductAttention(head_count)(x)

    def layer_norm(self, x):
        return nn.LayerNorm()(x)

    def dense(self, x, width):
        return nn.Dense(width)(x)


class Classifier(nn.Module):
    architecture: str

    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(CLASS_COUNT)(ARCHITECTURES[self.architecture].compute_features(LinenOps(train), x))


def time_fit(architecture, lowering=None):
    devices, shape = get_devices("cpu"), ARCHITECTURES[architecture].input_shape
    recipe = jd.recipe("mnist-cnn", augment=None, batch_size=BATCH_SIZE, usual_shape=shape, steps=2**30)
    recipe = recipe.replace(model=Classifier(architecture))
    x, y = _generate_examples(16 * BATCH_SIZE, shape)
    learner = jd.Learner(recipe, make_default_spec(recipe, len(x)), platform="cpu", lowering=lowering)
    mesh = choose_mesh(devices, BATCH_SIZE, learner.model)
    runner = StepRunner(learner, mesh, Examples(x, y, np.arange(len(x))))

    def run_steps(step_count):
        until = runner.step + step_count
        while runner.step < until:
            runner.run_steps(until)

    method = f"{learner.lowering}, devices={mesh.size}, compiled in {runner.compile_seconds:.0f} s"
    return make_step_benchmark(
        partial(time_call, run_steps), parameters=optax.tree.size(runner.state.params), method=method
    )


def time_jitted_loop(architecture):
    module, optimizer = Classifier(architecture), optax.adam(1e-3)
    x, y = jax.device_put(_generate_examples(BATCH_SIZE, ARCHITECTURES[architecture].input_shape))
    variables = jax.jit(partial(module.init, train=False))(jax.random.key(0), x)
    state = variables["params"], variables.get("batch_stats", {}), optimizer.init(variables["params"])

    def compute_loss(params, stats, x, y):
        logits, updated = module.apply({"params": params, "batch_stats": stats}, x, train=True, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), updated["batch_stats"]

    @partial(jax.jit, donate_argnums=0)
    def step(state, x, y):
        params, stats, opt_state = state
        gradients, stats = jax.grad(compute_loss, has_aux=True)(params, stats, x, y)
        updates, opt_state = optimizer.update(gradients, opt_state)
        return optax.apply_updates(params, updates), stats, opt_state

    def run_steps(step_count):
        nonlocal state
        for _ in range(step_count):
            state = step(state, x, y)
        jax.block_until_ready(state)

    return make_step_benchmark(partial(time_call, run_steps), parameters=optax.tree.size(state[0]))


def _generate_examples(example_count, shape):
    generator = np.random.default_rng(0)
    return generator.random((example_count, *shape), "f4"), generator.integers(
        CLASS_COUNT, size=example_count, dtype="i4"
    )
