"""A sequence of `Layer` objects, as a Flax module and as a `Model`."""

import math
from dataclasses import dataclass
from functools import cached_property

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdigits import prng
from jaxdigits.backends import BACKENDS, BackendName
from jaxdigits.distributed.sharding import BatchSharding
from jaxdigits.layers import Context, Conv, Dense, Initializer, Layer, Shape
from jaxdigits.layers.graph import LayerArrays, LayerNode, apply_layers, infer_shapes, walk_nodes
from jaxdigits.models.protocol import TrainingOutputs, Variables, infer_variable_shapes
from jaxdigits.models.summary_table import LayerRow


class Network(nn.Module):
    """A Flax Linen module that applies `Layer` objects. Its variables have the names and shapes of stock Flax's.

    Attributes:
        layers: The layers, in order.
        initialiser: "keras" or "pytorch", as in `Recipe`.
        lowering: The backend: "tuned" for float32 on a CPU, else "native".
        precision: The dtype of activations. Parameters, statistics and outputs are float32.
        pretrained: The number of leading layers whose statistics stay frozen in training.
    """

    layers: tuple[Layer, ...]
    initialiser: Initializer = "keras"
    lowering: BackendName = "native"
    precision: str = "float32"
    pretrained: int = 0

    @nn.compact
    def __call__(
        self, x: Array, *, train: bool = False, seeds: Array | None = None, sharding: BatchSharding | None = None
    ) -> Array:
        """Map (N, H, W, C) images or (N, F) features to outputs. Dropout uses `seeds`, else the `dropout` stream."""
        nodes = infer_shapes(self.layers, x.shape[1:], self.pretrained)
        if self.is_initializing():
            self._init_variables(nodes)
            return jnp.zeros((len(x), *nodes[-1].output_shape))
        if train and seeds is None and self.has_rng("dropout"):
            seeds = jax.random.bits(self.make_rng("dropout"), (len(x),))
        context = Context(train, seeds if train else None, sharding or BatchSharding())
        arrays = _group_by_layer(self.variables, nodes)
        # In half precision, a final Dense layer still computes its logits in float32.
        hidden_count = len(nodes) - (self.precision != "float32" and type(self.layers[-1]) is Dense)
        x = x.astype(self.precision if hidden_count else jnp.float32)
        x, state = BACKENDS[self.lowering].apply_layers(nodes[:hidden_count], arrays, x, context)
        x, _ = apply_layers(nodes[hidden_count:], arrays, x.astype(jnp.float32), context)
        for name, layer_state in state.items():
            self.put_variable("batch_stats", name, layer_state)
        return x

    def _init_variables(self, nodes: list[LayerNode]) -> None:
        seed = prng.key_to_seed(self.make_rng("params"))
        for layer, layer_index, name, shape, *_ in walk_nodes(nodes):
            if params := layer.init_params(prng.fold_in(seed, layer_index), shape, self.initialiser):
                self.put_variable("params", name, params)
            if state := layer.init_state(shape):
                self.put_variable("batch_stats", name, state)


@dataclass(frozen=True)
class SequentialModel:
    """The `Model` of a `Network`."""

    network: Network
    input_shape: Shape
    freezes_backbone: bool = False

    supports_shard_map = True

    @cached_property
    def nodes(self) -> list[LayerNode]:
        return infer_shapes(self.network.layers, self.input_shape, self.network.pretrained)

    @property
    def has_custom_code(self) -> bool:
        return not all(node.layer.is_built_in() for node in walk_nodes(self.nodes))

    @property
    def has_convolution(self) -> bool:
        return any(isinstance(node.layer, Conv) for node in walk_nodes(self.nodes))

    @property
    def uses_xla_convolution(self) -> bool:
        custom_nodes = (node for node in walk_nodes(self.nodes) if not (node.layer.is_built_in() or node.branches))
        return BACKENDS[self.network.lowering].uses_xla_convolution(self.nodes) or any(
            map(_calls_convolution, custom_nodes)
        )

    @property
    def backbone_layers(self) -> frozenset[str]:
        return frozenset(node.name for node in walk_nodes(self.nodes) if node.is_pretrained)

    def init(self, key: Array) -> Variables:
        return dict(self.network.init(key, jnp.zeros((1, *self.input_shape), jnp.float32)))

    def apply(self, variables: Variables, x: Array) -> Array:
        return self.network.apply(variables, x)  # type: ignore[return-value]

    def apply_with_auxiliary(self, variables: Variables, x: Array) -> tuple[Array, None]:
        return self.apply(variables, x), None

    def apply_training(self, variables: Variables, x: Array, key: Array, context: Context) -> TrainingOutputs:
        frozen = self.backbone_layers & variables["params"].keys() if self.freezes_backbone else ()
        params = variables["params"] | {name: lax.stop_gradient(variables["params"][name]) for name in frozen}
        mutable, (_, seeds, sharding) = [*variables.keys() - {"params"}], context
        variables = variables | {"params": params}
        outputs, state = self.network.apply(variables, x, train=True, seeds=seeds, sharding=sharding, mutable=mutable)
        return TrainingOutputs(outputs, dict(state))

    def compute_layer_outputs(self, variables: Variables, x: Array) -> dict[str, Array]:
        outputs: dict[str, Array] = {}
        apply_layers(self.nodes, _group_by_layer(variables, self.nodes), x, Context(), outputs)
        return outputs

    def summarize_layers(self) -> list[LayerRow]:
        params, rows = infer_variable_shapes(self)["params"], []
        for layer, _, name, _, output_shape, *_ in walk_nodes(self.nodes):
            sizes = {key: leaf.size for key, leaf in params.get(name, {}).items()}
            # Counted from the kernel, which is used once per output position: a backend's jaxpr may do fewer FLOPs.
            flops = 2 * sizes.get("kernel", 0) * math.prod(output_shape[:-1])
            rows.append(LayerRow(layer.label, output_shape, sum(sizes.values()), flops))
        return rows

    def find_preaveraged_layers(self, sharding: BatchSharding) -> set[str]:
        return BACKENDS[self.network.lowering].find_preaveraged_layers(self.nodes, sharding)


def _calls_convolution(node: LayerNode) -> bool:
    def apply_layer(x: Array) -> Array:
        params = node.layer.init_params(jnp.uint32(0), node.input_shape, "keras") | node.layer.init_state(
            node.input_shape
        )
        return node.layer(x, params, Context())

    return "conv_general_dilated" in str(
        jax.make_jaxpr(apply_layer)(jax.ShapeDtypeStruct((1, *node.input_shape), "f4"))
    )


def _group_by_layer(variables: nn.module.VariableDict, nodes: list[LayerNode]) -> LayerArrays:
    params, state = variables.get("params", {}), variables.get("batch_stats", {})
    return {node.name: {**params.get(node.name, {}), **state.get(node.name, {})} for node in walk_nodes(nodes)}
