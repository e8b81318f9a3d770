"""The networks. Each is built with `num_classes=`, takes `(images, *, train)` and gives logits."""

from imgcls_jax.models.convnets import FashionCNN, LandmarkCNN, SimpleCNN, SmallCNN
from imgcls_jax.models.mlp import MLP
from imgcls_jax.models.pretrained import load_pretrained
from imgcls_jax.models.resnet import ResNet, ResNet18, ResNet50
from imgcls_jax.models.tiny import TinyNet, fold_norms
from imgcls_jax.models.vgg import VGGLike
from imgcls_jax.models.whitened import WhitenedCNN, whiten

__all__ = [
    "MLP",
    "FashionCNN",
    "LandmarkCNN",
    "ResNet",
    "ResNet18",
    "ResNet50",
    "SimpleCNN",
    "SmallCNN",
    "TinyNet",
    "VGGLike",
    "WhitenedCNN",
    "fold_norms",
    "load_pretrained",
    "whiten",
]
