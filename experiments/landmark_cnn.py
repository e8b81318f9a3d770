"""Three convolutions on photographs, resized to 256x256. Bring your own:

    imgcls pack photos landmarks --schema landmark
    python -m experiments.landmark_cnn --data "landmarks/*.tfrecord"

Expect 52.0% test accuracy on 1,000 photographs of five kinds of flower, in about 100 seconds on two
Zen 3 CPU cores.

The original tutorial uses pixels from 0 to 255. Here they run from 0 to 1.
"""

import optax

from imgcls_jax import Experiment, main, models

experiment = Experiment(
    data="landmarks/*.tfrecord",
    image_size=256,
    model=models.LandmarkCNN,
    optimizer=optax.adam,
    learning_rate=1e-3,
    batch_size=32,
    epochs=5,
)

if __name__ == "__main__":
    main(experiment)
