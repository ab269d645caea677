"""Keras 3's `fit`, on the backend that KERAS_BACKEND names."""

import itertools
import math
import time

import keras
from keras import layers

from frameworks.timing import make_step_benchmark, select_fastest
from frameworks.workload import generate_batches, has_convolution, list_layers

ON_JAX = keras.backend.backend() == "jax"


class EpochTimer(keras.callbacks.Callback):
    """Excludes the setup of `fit` before its first batch, which a long run amortizes."""

    def on_train_batch_begin(self, batch, logs=None):
        if batch == 0:
            self.start_time = time.perf_counter()

    def on_epoch_end(self, epoch, logs=None):
        self.seconds = time.perf_counter() - self.start_time


def benchmark_steps(recipe, *, augment=False, step_count=None):
    """On a CPU, XLA slows TensorFlow's convolutions, and `steps_per_execution` does not speed up such long steps."""
    x, y = generate_batches(recipe)
    get_data, device = _load_jax_data(x, y) if ON_JAX else _load_tensorflow_data(x, y)
    is_cpu_convolution = has_convolution(recipe) and device == "cpu"
    steps_per_call = 1 if is_cpu_convolution else 32

    def make_benchmark(jit):
        model, timer = _build_model(recipe, augment, jit_compile=jit, steps_per_execution=steps_per_call), EpochTimer()

        def train(count):
            model.fit(get_data(), steps_per_epoch=count, shuffle=False, verbose=0, callbacks=[timer])
            return timer.seconds

        parameters = sum(math.prod(weight.shape) for weight in model.trainable_weights)
        method = f"jit_compile={jit}, steps_per_execution={steps_per_call}"
        metadata = {"parameters": parameters, "device": device, "method": method}
        return make_step_benchmark(train, steps_per_call=steps_per_call, step_count=step_count, **metadata)

    jit_options = [True] if ON_JAX else [False] if is_cpu_convolution or augment else [False, True]
    return select_fastest([make_benchmark(jit) for jit in jit_options])


def _load_jax_data(x, y):
    import jax

    device_batches = jax.device_put(list(zip(x, y, strict=True)))
    return lambda: (batch for batch in itertools.cycle(device_batches)), jax.devices()[0].device_kind


def _load_tensorflow_data(x, y):
    import tensorflow as tf

    dataset = tf.data.Dataset.from_tensor_slices((x, y)).repeat().prefetch(tf.data.AUTOTUNE)
    return lambda: dataset, "gpu" if tf.config.list_physical_devices("GPU") else "cpu"


def _build_model(recipe, augment, **options):
    augmentation = _build_augmentation(**recipe["augment"]) if augment else []
    model = keras.Sequential(
        [keras.Input(recipe["usual_shape"]), *augmentation, *map(_build_layer, list_layers(recipe))]
    )
    loss = keras.losses.BinaryCrossentropy if recipe["task"] == "binary" else keras.losses.SparseCategoricalCrossentropy
    settings = recipe["optimizer"]
    optimizer = {"class_name": settings["name"], "config": {"learning_rate": settings["learning_rate"]}}
    model.compile(keras.optimizers.get(optimizer), loss(from_logits=True), **options)
    return model


def _build_layer(layer):
    match layer["kind"]:
        case "conv":
            return layers.Conv2D(layer["filters"], layer["size"], layer["stride"], layer["padding"])
        case "pool":
            return layers.MaxPooling2D(layer["size"])
        case "flatten":
            return layers.Flatten()
        case "dense":
            return layers.Dense(layer["units"])
        case "batchnorm":
            return layers.BatchNormalization(momentum=layer["momentum"], epsilon=layer["epsilon"])
        case "dropout":
            return layers.Dropout(layer["rate"])
    return layers.Activation(layer["name"])


def _build_augmentation(rotation_degrees, shift, shear_degrees, zoom, flip_horizontal, **_):
    return [
        layers.RandomRotation(rotation_degrees / 360, fill_mode="nearest"),
        layers.RandomTranslation(shift, shift, fill_mode="nearest"),
        layers.RandomShear(math.tan(math.radians(shear_degrees)), fill_mode="nearest"),
        layers.RandomZoom(zoom, zoom, fill_mode="nearest"),
        *([layers.RandomFlip("horizontal")] if flip_horizontal else []),
    ]
