"""Keras 3 on TensorFlow as a contender, through `fit`: as the tutorials use it, or tuned."""

import time
from functools import cache
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from imgcls_jax.benchmark.worker import Contender


class Stopwatch(keras.callbacks.Callback):
    """Runs only while `fit` or `predict` works.

    Before they return, TensorFlow waits for its data pipeline to stop, for up to as long as the
    work took. That and their setting up happen once in a real run, but in every turn of a race.
    """

    started = seconds = 0.0

    def on_train_begin(self, logs: Any = None) -> None:
        self.started = time.perf_counter()

    def on_train_end(self, logs: Any = None) -> None:
        self.seconds += time.perf_counter() - self.started

    on_predict_begin, on_predict_end = on_train_begin, on_train_end


def build(
    job: dict[str, Any],
    images: np.ndarray,
    labels: np.ndarray,
    tuned: bool = False,
    bfloat16: bool = False,
) -> Contender:
    keras.config.set_dtype_policy("mixed_bfloat16" if bfloat16 else "float32")
    if tuned:  # `fit` is given indices, into images that stay on the device
        pixels, inputs = tf.identity(images), np.arange(len(images), dtype=np.int32)
        indices = keras.Input((), dtype="int32")
        picked = keras.layers.Lambda(lambda x: tf.gather(pixels, x), images.shape[1:])(indices)
        model = _compile(job, indices, picked, steps_per_execution=job["steps"])
    else:
        model, inputs = make_model(job, images.shape[1:]), images

    @cache
    def in_float32() -> keras.Model:
        keras.config.set_dtype_policy("float32")
        tf.config.experimental.enable_tensor_float_32_execution(False)
        twin = make_model(job, images.shape[1:])
        twin.set_weights(model.get_weights())
        return twin

    gpus = tf.config.get_visible_devices("GPU")
    stopwatch = Stopwatch()
    options = {"verbose": 0, "callbacks": [stopwatch]}
    return Contender(
        train=lambda: model.fit(inputs, labels, batch_size=job["batch_size"], **options),
        infer=lambda batch_size: in_float32().predict(images, batch_size=batch_size, **options),
        clock=lambda: stopwatch.seconds,
        count=model.count_params(),
        device=tf.config.experimental.get_device_details(gpus[0])["device_name"] if gpus else "cpu",
        peak_device_bytes=lambda: (
            tf.config.experimental.get_memory_info("GPU:0")["peak"] if gpus else None
        ),
    )


def make_model(job: dict[str, Any], image_shape: tuple[int, ...]) -> keras.Model:
    images = keras.Input(image_shape)
    return _compile(job, images, images)


def _compile(job: dict[str, Any], inputs: Any, images: Any, **options: Any) -> keras.Model:
    network, (low, high), rate = job["network"], job["pixel_range"], job["learning_rate"]
    scaled = keras.layers.Rescaling((high - low) / 255, low)(images)
    model = keras.Model(inputs, _apply(network["layers"], scaled))
    is_adam = network["optimizer"] == "adam"
    model.compile(
        keras.optimizers.Adam(rate) if is_adam else keras.optimizers.SGD(rate, network["momentum"]),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
        **options,
    )
    return model


def _apply(specs: list[list], x: Any) -> Any:
    makers: dict[str, Any] = {
        "conv": lambda width, padding: keras.layers.Conv2D(width, 3, padding=padding),
        "dense": keras.layers.Dense,
        "norm": keras.layers.BatchNormalization,
        "relu": keras.layers.ReLU,
        "sigmoid": lambda: keras.layers.Activation("sigmoid"),
        "pool": keras.layers.MaxPooling2D,
        "flatten": keras.layers.Flatten,
        "dropout": keras.layers.Dropout,
        "skip": lambda inner: lambda x: keras.layers.concatenate([_apply(inner, x), x]),
    }
    for kind, *arguments in specs:
        x = makers[kind](*arguments)(x)
    return x
