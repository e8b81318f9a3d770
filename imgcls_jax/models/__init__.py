"""The networks. Each is built with `num_classes=`, takes `(images, *, train)` and gives logits."""

from imgcls_jax.models.convnets import FashionCNN, LandmarkCNN, SimpleCNN, SmallCNN
from imgcls_jax.models.mlp import MLP
from imgcls_jax.models.vgg import VGGLike

__all__ = ["MLP", "FashionCNN", "LandmarkCNN", "SimpleCNN", "SmallCNN", "VGGLike"]
