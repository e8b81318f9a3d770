"""The Keras and tf.data side of stages.py."""

import json
import os
import sys
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from imgcls_jax.benchmark.with_keras import make_model
from imgcls_jax.benchmark.worker import seconds_each


def vgg() -> keras.Model:
    return make_model(json.loads(Path("job.json").read_text()), (32, 32, 3))


def start() -> None:
    data = np.load("cifar10.npz")
    stop = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: os._exit(0))
    vgg().fit(data["images"], data["labels"], batch_size=32, callbacks=[stop], verbose=0)


def save() -> None:
    vgg().save("model.keras")


def predict() -> None:
    image = keras.utils.img_to_array(keras.utils.load_img("image.png"))
    print(np.argmax(keras.saving.load_model("model.keras", compile=False)(image[None])))


def augment() -> None:
    generator = tf.keras.preprocessing.image.ImageDataGenerator(
        rotation_range=30,
        width_shift_range=0.1,
        height_shift_range=0.1,
        shear_range=0.2,
        zoom_range=0.1,
        horizontal_flip=True,
    )
    batches = generator.flow(np.load("fashion.npy"), batch_size=32)
    next(batches)
    print(json.dumps({"32 images": seconds_each(lambda: next(batches), 1)}))


def read() -> None:
    def decode(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        kinds = {"image_raw": tf.string, "landmark_id": tf.int64}
        schema = {key: tf.io.FixedLenFeature([], kind) for key, kind in kinds.items()}
        example = tf.io.parse_single_example(record, schema)
        image = tf.image.resize(tf.io.decode_jpeg(example["image_raw"], 3), (256, 256))
        return tf.cast(image, tf.uint8), example["landmark_id"]

    paths = sorted(map(str, Path("landmarks").iterdir()))
    records = tf.data.TFRecordDataset(paths, num_parallel_reads=tf.data.AUTOTUNE)
    decoded = records.map(decode, tf.data.AUTOTUNE)

    def seconds(dataset: tf.data.Dataset) -> float:
        """Up to the last batch. After it, TensorFlow waits for the pipeline to stop."""
        started = time.perf_counter()
        return max(time.perf_counter() for _ in dataset.batch(32).prefetch(2)) - started

    first, cached = seconds(decoded), decoded.cache()
    seconds(cached)
    print(json.dumps({"first pass": first, "later pass": seconds(cached.shuffle(1000))}))


if __name__ == "__main__":
    stages = (start, save, predict, augment, read)
    {stage.__name__: stage for stage in stages}[sys.argv[1]]()
