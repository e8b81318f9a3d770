"""A small vision transformer, to race against PyTorch."""

from functools import partial

from imgcls_jax import Experiment, models

experiment = Experiment(
    data="cifar10",
    model=partial(models.ViT, patch=4, width=128, depth=6, heads=4, mlp_ratio=2, class_token=False),
    batch_size=128,
)
