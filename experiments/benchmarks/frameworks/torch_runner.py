"""PyTorch: channels-last, a fused optimizer where there is one, and the data resident on the device."""

import itertools
from functools import partial

import torch
from torch import nn

from frameworks import torch_mnist_reference as reference
from frameworks.timing import Benchmark, make_call_benchmark, make_step_benchmark, select_fastest, time_call
from frameworks.torch_mnist_reference import DEVICE, enable_optimizations, synchronize
from frameworks.workload import expand_layers, generate_batches, generate_images, list_layers

ON_GPU = DEVICE == "cuda"
PREDICTION_BATCH_SIZES = (4, 16, 64, 256, 1024, 4096)
MAX_STEPS_PER_GRAPH = 16
GRAPH_WARMUP_CALLS = 3


class Flatten(nn.Module):
    """Flattens in channels-last order, which needs no copy."""

    def forward(self, x):
        return x.permute(0, 2, 3, 1).flatten(1)


class Residual(nn.Module):
    def __init__(self, body, shortcut):
        super().__init__()
        self.body, self.shortcut = (nn.Sequential(*map(_build_layer, expand_layers(each))) for each in (body, shortcut))

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


class CapturedGraph:
    """The kernels that `function()` launches, as one CUDA graph."""

    def __init__(self, function):
        self._function = function  # The graph stores device addresses only; this reference keeps the tensors allocated.
        self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        synchronize()
        # Compilation, autotuning and optimizer state allocation must finish before capture, on a non-default stream.
        with torch.cuda.stream(stream):
            for _ in range(GRAPH_WARMUP_CALLS):
                function()
        with torch.cuda.graph(self._graph, stream=stream):
            function()

    def replay(self):
        self._graph.replay()


def benchmark_steps(recipe, *, compiled=False, bf16=False, cuda_graph=False):
    """Return the training-step benchmark of `recipe`, or None if the device lacks a requested feature.

    With `cuda_graph`, the forward pass, backward pass and optimizer update of up to `MAX_STEPS_PER_GRAPH` consecutive
    steps are captured in one CUDA graph.
    """
    if (bf16 and not _has_bf16()) or (cuda_graph and not ON_GPU):
        return None
    network, metadata = _build_network(recipe)
    optimizer = _build_optimizer(list(network.parameters()), capturable=cuda_graph, **recipe["optimizer"])
    is_binary = recipe["task"] == "binary"
    criterion = nn.BCEWithLogitsLoss() if is_binary else nn.CrossEntropyLoss()
    inputs, labels = (torch.from_numpy(array).to(DEVICE) for array in generate_batches(recipe))
    device_batches = list(zip(map(_to_channels_last, inputs), labels if is_binary else labels.long(), strict=True))

    def compute_loss(x, y):
        # Graph capture does not support autocast's weight cache.
        with torch.autocast(DEVICE, torch.bfloat16, enabled=bf16, cache_enabled=False):
            return criterion(network(x), y)

    update_parameters = optimizer.step
    if compiled:
        # "reduce-overhead" captures its own graphs, which cannot be nested in the graph of the whole step.
        compute_loss = torch.compile(compute_loss, mode="reduce-overhead" if ON_GPU and not cuda_graph else None)
        if not optimizer.defaults.get("fused"):
            update_parameters = torch.compile(update_parameters)

    def train_on_batches(selected_batches):
        for x, y in selected_batches:
            optimizer.zero_grad()
            compute_loss(x, y).backward()
            update_parameters()

    if cuda_graph:
        graph_batches = device_batches[:MAX_STEPS_PER_GRAPH]
        graph, steps_per_call = CapturedGraph(partial(train_on_batches, graph_batches)), len(graph_batches)
        metadata["method"] = f"{steps_per_call} steps per CUDA graph"

        def enqueue_steps(step_count):
            for _ in range(step_count // steps_per_call):
                graph.replay()
    else:
        batch_iterator, steps_per_call = itertools.cycle(device_batches), 1

        def enqueue_steps(step_count):
            train_on_batches(itertools.islice(batch_iterator, step_count))

    def run_steps(step_count):
        enqueue_steps(step_count)
        synchronize()

    return make_step_benchmark(partial(time_call, run_steps), steps_per_call=steps_per_call, **metadata)


def benchmark_prediction(recipe, count, *, bf16=False):
    if bf16 and not _has_bf16():
        return None
    network, metadata = _build_network(recipe)
    network.eval()
    images = generate_images(recipe, count)
    to_probabilities = torch.sigmoid if recipe["task"] == "binary" else partial(torch.softmax, dim=1)

    @torch.inference_mode()
    @torch.autocast(DEVICE, torch.bfloat16, enabled=bf16)
    def predict_probabilities(images, batch_size):
        logits = [network(_to_channels_last(x) / 255) for x in torch.from_numpy(images).to(DEVICE).split(batch_size)]
        return to_probabilities(torch.cat(logits).float()).cpu().numpy()

    sample = images if ON_GPU else images[: count // 8]
    batch_sizes = [batch_size for batch_size in PREDICTION_BATCH_SIZES if batch_size <= len(sample)]
    batch_size = select_fastest(
        [
            make_call_benchmark(partial(predict_probabilities, sample, batch_size), batch_size=batch_size)
            for batch_size in batch_sizes
        ]
    ).metadata["batch_size"]
    return make_call_benchmark(
        partial(predict_probabilities, images, batch_size), method=f"batch {batch_size}", **metadata
    )


def benchmark_time_to_accuracy(data):
    enable_optimizations()
    train, test = (reference.read_split(data, split) for split in ("train", "t10k"))
    seeds = itertools.count()

    def train_and_evaluate(seed):
        network, seconds = reference.train(*train, seed)
        return {"ms": 1e3 * seconds, "accuracy": reference.compute_accuracy(network, *test)}

    train_and_evaluate(0)
    return Benchmark(lambda: train_and_evaluate(next(seeds)), {"device": _get_device_name()})


def _build_network(recipe):
    enable_optimizations()
    network = nn.Sequential(*map(_build_layer, list_layers(recipe)))
    network(_to_channels_last(torch.rand(2, *recipe["usual_shape"])))  # materializes the lazy layers
    metadata = {"parameters": sum(p.numel() for p in network.parameters()), "device": _get_device_name()}
    return network.to(DEVICE, memory_format=torch.channels_last), metadata


def _build_layer(layer):
    match layer["kind"]:
        case "conv":
            padding = {"same": layer["size"] // 2, "valid": 0}.get(layer["padding"], layer["padding"])
            return nn.LazyConv2d(layer["filters"], layer["size"], layer["stride"], padding, bias=layer["bias"])
        case "pool":
            return nn.MaxPool2d(layer["size"], layer["stride"], layer["padding"])
        case "globalpool":
            return nn.AdaptiveAvgPool2d(1)
        case "residual":
            return Residual(layer["body"], layer["shortcut"])
        case "flatten":
            return Flatten()
        case "dense":
            return nn.LazyLinear(layer["units"])
        case "batchnorm":
            layer_type = nn.LazyBatchNorm1d if layer["is_flat"] else nn.LazyBatchNorm2d
            return layer_type(layer["epsilon"], 1 - layer["momentum"])
        case "dropout":
            return nn.Dropout(layer["rate"])
    return {"relu": nn.ReLU(inplace=True), "silu": nn.SiLU(), "tanh": nn.Tanh(), "sigmoid": nn.Sigmoid()}[layer["name"]]


def _build_optimizer(parameters, name, learning_rate, betas, epsilon, *, capturable, **_):
    return {
        "adam": partial(torch.optim.Adam, betas=tuple(betas), eps=epsilon, fused=True, capturable=capturable),
        "rmsprop": partial(torch.optim.RMSprop, alpha=0.9, eps=epsilon, capturable=capturable),
        "adadelta": partial(torch.optim.Adadelta, rho=0.95, eps=epsilon, capturable=capturable),
        "sgd": partial(torch.optim.SGD, fused=True),
    }[name](parameters, learning_rate)


def _to_channels_last(x):
    return x.permute(0, 3, 1, 2) if x.ndim == 4 else x


def _has_bf16():
    return (
        torch.cuda.is_bf16_supported(including_emulation=False)
        if ON_GPU
        else torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def _get_device_name():
    return torch.cuda.get_device_name() if ON_GPU else "cpu"
