"""Fine-tune an ImageNet ResNet on a few hundred photographs in class folders.

    python -m experiments.photos_finetune --data photos

Expect 90.0 ± 1.0% test accuracy on 1,000 photographs of five kinds of flower, in about 2 minutes on
two Zen 3 CPU cores.

It shows how to load weights into a network that you build. `imgcls train photos` is more accurate.
"""

from functools import partial

from imgcls_jax import Experiment, augment, losses, main, models, optimizers, schedules

WEIGHTS = "timm/resnet18.a1_in1k"  # on Hugging Face; or a folder that holds model.safetensors

experiment = Experiment(
    data="photos",
    image_size=192,
    model=partial(models.ResNet18, fixed_statistics=True),
    initialise=partial(models.load_pretrained, source=WEIGHTS),
    frozen=("conv1/*", "bn1/*", "layer[123]_*"),
    augment=augment.compose(
        partial(augment.flip, alternate=True), partial(augment.random_resized_crop, area=(0.5, 1))
    ),
    loss=partial(losses.cross_entropy, smoothing=0.1),
    optimizer=optimizers.grouped(
        {"fc/*": optimizers.scaled(optimizers.adamw, 20), "*": optimizers.adamw}
    ),
    schedule=partial(schedules.cosine, warmup=0.15),
    learning_rate=5e-4,
    batch_size=32,
    epochs=5,
)

if __name__ == "__main__":
    main(experiment)
