"""Fine-tuning of a whole pretrained network, as `imgcls train --finetune` wrote it.

    python script.py

Take the flip out if left and right matter in your images.
"""

from functools import partial

from imgcls_jax import Experiment, augment, main, models, optimizers, schedules

experiment = Experiment(
    data="photos",
    model=partial(models.pretrained, "timm/NAME"),
    augment=augment.compose(
        partial(augment.flip, alternate=True), partial(augment.random_resized_crop, area=(0.6, 1))
    ),
    optimizer=optimizers.grouped(
        {
            "head/*": optimizers.scaled(optimizers.adamw, 50),
            "*": optimizers.layer_decay(optimizers.adamw, first=0.05),
        }
    ),
    schedule=partial(schedules.cosine, warmup=0.2),
    learning_rate=5e-5,
    batch_size=32,
    epochs=5,
)

if __name__ == "__main__":
    main(experiment)
