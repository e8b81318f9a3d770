"""The networks. Each is built with `num_classes=`, takes `(images, *, train)` and gives logits."""

from imgcls_jax.models.convnets import FashionCNN, LandmarkCNN, SimpleCNN, SmallCNN
from imgcls_jax.models.convnext import ConvNeXt
from imgcls_jax.models.loading import load_pretrained
from imgcls_jax.models.mlp import MLP
from imgcls_jax.models.named import pretrained
from imgcls_jax.models.resnet import CifarResNet, ResNet, ResNet18, ResNet50
from imgcls_jax.models.tiny import TinyNet, fold_norms
from imgcls_jax.models.vgg import VGGLike
from imgcls_jax.models.vit import ViT
from imgcls_jax.models.whitened import WhitenedCNN, whiten
from imgcls_jax.models.wide_resnet import WideResNet

__all__ = [
    "MLP",
    "CifarResNet",
    "ConvNeXt",
    "FashionCNN",
    "LandmarkCNN",
    "ResNet",
    "ResNet18",
    "ResNet50",
    "SimpleCNN",
    "SmallCNN",
    "TinyNet",
    "VGGLike",
    "ViT",
    "WhitenedCNN",
    "WideResNet",
    "fold_norms",
    "load_pretrained",
    "pretrained",
    "whiten",
]
