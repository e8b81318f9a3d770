"""The layers that networks.py lists, in PyTorch."""

from functools import partial
from typing import Any

import torch
from torch import nn


def make_layers(specs: list[list], tuned: bool) -> list[nn.Module]:
    built: list[nn.Module] = []
    is_flat = False
    for kind, *arguments in specs:
        is_flat = is_flat or kind == "flatten"
        makers: dict[str, Any] = {
            "conv": lambda width, padding: nn.LazyConv2d(width, 3, padding=int(padding == "same")),
            "dense": nn.LazyLinear,
            "norm": nn.LazyBatchNorm1d if is_flat else nn.LazyBatchNorm2d,
            "relu": partial(nn.ReLU, inplace=tuned),
            "sigmoid": nn.Sigmoid,
            "pool": partial(nn.MaxPool2d, 2),
            "flatten": nn.Flatten,
            "dropout": nn.Dropout,
            "skip": lambda inner: Skip(*make_layers(inner, tuned)),
            "residual": partial(Residual, inplace=tuned),
            "bare conv": partial(nn.LazyConv2d, kernel_size=3, padding=1, bias=False),
            "mean": partial(nn.AdaptiveAvgPool2d, 1),
            "transformer": Transformer,
        }
        # Our models pool before a ReLU, so the tuned peer does too.
        goes_first = tuned and kind == "pool" and isinstance(built[-1], nn.ReLU)
        built.insert(len(built) - goes_first, makers[kind](*arguments))
    return built


class Skip(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([super().forward(x), x], dim=1)


class Residual(nn.Module):
    def __init__(self, width: int, stride: int, inplace: bool) -> None:
        super().__init__()
        conv = partial(nn.LazyConv2d, width, 3, padding=1, bias=False)
        first = conv(stride=stride), nn.BatchNorm2d(width), nn.ReLU(inplace)
        self.branch = nn.Sequential(*first, conv(), nn.BatchNorm2d(width))
        self.stride, self.relu = stride, nn.ReLU(inplace)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.branch(x)
        if self.stride > 1:
            added = y.shape[1] - x.shape[1]
            x = nn.functional.pad(x[..., :: self.stride, :: self.stride], (0, 0, 0, 0, 0, added))
        return self.relu(y + x)


class Encoder(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.heads, self.project = heads, nn.Linear(width, width)
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        mlp = nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), *mlp)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*qkv)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    """A ViT without a class token, up to its head."""

    def __init__(self, patch: int, width: int, depth: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.embed, self.norm = nn.LazyConv2d(width, patch, patch), nn.LayerNorm(width)
        self.blocks = nn.Sequential(*(Encoder(width, heads, hidden) for _ in range(depth)))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = self.embed(images).flatten(2).transpose(1, 2)
        if not hasattr(self, "positions"):  # the first call says how many tokens there are
            self.positions = nn.Parameter(0.02 * torch.randn_like(x[0]))
        return self.norm(self.blocks(x + self.positions).mean(1))
