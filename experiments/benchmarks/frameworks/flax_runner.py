"""Plain Flax: standard layers and a jitted step with donated state. A dense network may also scan a whole epoch."""

import itertools
from functools import partial

import flax.linen as nn
import jax
import optax
from flax.core import freeze

from frameworks.timing import make_step_benchmark, select_fastest, time_call
from frameworks.workload import generate_batches, has_convolution, list_layers


class Network(nn.Module):
    layers: tuple

    @nn.compact
    def __call__(self, x, train=False):
        for layer in self.layers:
            match layer["kind"]:
                case "conv":
                    x = nn.Conv(layer["filters"], (layer["size"],) * 2, layer["stride"], layer["padding"].upper())(x)
                case "pool":
                    x = nn.max_pool(x, (layer["size"],) * 2, (layer["size"],) * 2)
                case "flatten":
                    x = x.reshape(len(x), -1)
                case "dense":
                    x = nn.Dense(layer["units"])(x)
                case "batchnorm":
                    x = nn.BatchNorm(not train, momentum=layer["momentum"], epsilon=layer["epsilon"])(x)
                case "dropout":
                    x = nn.Dropout(layer["rate"], deterministic=not train)(x)
                case "activation":
                    x = getattr(nn, layer["name"])(x)
        return x


def build_network(recipe):
    return Network(tuple(map(freeze, list_layers(recipe))))


def benchmark_steps(recipe):
    network, optimizer = build_network(recipe), _build_optimizer(**recipe["optimizer"])
    is_binary = recipe["task"] == "binary"
    criterion = optax.sigmoid_binary_cross_entropy if is_binary else optax.softmax_cross_entropy_with_integer_labels
    x, y = generate_batches(recipe)

    @jax.jit
    def init():
        variables = network.init(jax.random.key(0), x[0, :1])
        return variables["params"], variables.get("batch_stats", {}), optimizer.init(variables["params"]), 0

    def compute_loss(params, batch_stats, count, x, y):
        variables = {"params": params, "batch_stats": batch_stats}
        rngs = {"dropout": jax.random.fold_in(jax.random.key(1), count)}
        logits, updated = network.apply(variables, x, train=True, rngs=rngs, mutable=["batch_stats"])
        return criterion(logits, y).mean(), updated["batch_stats"]

    def step(state, batch):
        params, batch_stats, opt_state, count = state
        (loss, batch_stats), gradients = jax.value_and_grad(compute_loss, has_aux=True)(
            params, batch_stats, count, *batch
        )
        updates, opt_state = optimizer.update(gradients, opt_state, params)
        return (optax.apply_updates(params, updates), batch_stats, opt_state, count + 1), loss

    def make_benchmark(method, function, inputs, steps_per_call):
        state, jitted, batch_iterator = (
            init(),
            jax.jit(function, donate_argnums=0),
            itertools.cycle(jax.device_put(inputs)),
        )

        def train(count):
            nonlocal state
            for batch in itertools.islice(batch_iterator, count // steps_per_call):
                state, _ = jitted(state, batch)
            jax.block_until_ready(state)

        metadata = {
            "parameters": sum(p.size for p in jax.tree.leaves(state[0])),
            "device": jax.devices()[0].device_kind,
        }
        return make_step_benchmark(partial(time_call, train), steps_per_call=steps_per_call, method=method, **metadata)

    benchmarks = [make_benchmark("Python loop", step, list(zip(x, y, strict=True)), 1)]
    # On a CPU, the gradient of XLA's convolution is much slower inside a scan.
    if not has_convolution(recipe) or jax.default_backend() != "cpu":
        benchmarks.append(make_benchmark("scanned epoch", partial(jax.lax.scan, step), [(x, y)], len(x)))
    return select_fastest(benchmarks)


def _build_optimizer(name, learning_rate, betas, epsilon, **_):
    return {
        "adam": optax.adam(learning_rate, *betas, eps=epsilon),
        "rmsprop": optax.rmsprop(learning_rate, eps=epsilon),
        "adadelta": optax.adadelta(learning_rate, rho=0.95, eps=epsilon),
        "sgd": optax.sgd(learning_rate),
    }[name]
