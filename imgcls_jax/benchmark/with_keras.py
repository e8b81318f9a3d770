"""Keras 3 as a contender, through `fit` as the tutorials use it."""

from typing import Any

import keras
import numpy as np

from imgcls_jax.benchmark.worker import Contender


def build(job: dict[str, Any], images: np.ndarray, labels: np.ndarray) -> Contender:
    model = make_model(job, images.shape[1:])
    return Contender(
        train=lambda: model.fit(images, labels, batch_size=job["batch_size"], verbose=0),
        infer=lambda: model.predict(images, batch_size=job["batch_size"], verbose=0),
        count=model.count_params(),
    )


def make_model(job: dict[str, Any], image_shape: tuple[int, ...]) -> keras.Model:
    network, (low, high), rate = job["network"], job["pixel_range"], job["learning_rate"]
    inputs = keras.Input(image_shape)
    scaled = keras.layers.Rescaling((high - low) / 255, low)(inputs)
    model = keras.Model(inputs, _apply(network["layers"], scaled))
    is_adam = network["optimizer"] == "adam"
    model.compile(
        keras.optimizers.Adam(rate) if is_adam else keras.optimizers.SGD(rate, network["momentum"]),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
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
