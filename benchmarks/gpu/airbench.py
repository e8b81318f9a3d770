"""Keller Jordan's airbench94_muon recipe in PyTorch, as the peer of cifar10_fast.

    python airbench.py DATA.npz OPTIONS

The settings are the published ones (arXiv:2404.00498, and its repository's Muon variant). As there,
the clock starts with the data on the device and the weights drawn, and stops after scoring with six
views. It needs only numpy and PyTorch.
"""

import json
import math
import sys
import time

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.float16 if DEVICE == "cuda" else torch.float32
LAYOUT = torch.channels_last
MEAN, SPREAD = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)
MARGIN = 2  # pixels by which training images are shifted
WHITENING_BIAS_EPOCHS = 3


class Network(nn.Module):
    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.whitening = nn.Conv2d(3, 24, 2)
        self.whitening.weight.requires_grad = False
        layers: list[nn.Module] = [nn.GELU()]
        for inputs, width in zip((24, *widths), widths, strict=False):
            first, second = (nn.Conv2d(x, width, 3, padding=1, bias=False) for x in (inputs, width))
            norms = [nn.BatchNorm2d(width, eps=1e-12, momentum=0.4) for _ in range(2)]
            layers += [first, nn.MaxPool2d(2), norms[0], nn.GELU(), second, norms[1], nn.GELU()]
        self.body = nn.Sequential(*layers, nn.MaxPool2d(3), nn.Flatten())
        self.head = nn.Linear(widths[-1], 10, bias=False)
        self.to(DEVICE, DTYPE, memory_format=LAYOUT)
        for norm in self.layers(nn.BatchNorm2d):
            norm.float().weight.requires_grad = False

    def layers(self, kind: type) -> list:
        return [layer for layer in self.body if isinstance(layer, kind)]

    def forward(self, images: Tensor, *, trains_bias: bool = False) -> Tensor:
        bias = self.whitening.bias if trains_bias else self.whitening.bias.detach()
        features = self.body(functional.conv2d(images, self.whitening.weight, bias))
        return self.head(features) / features.shape[1]

    @torch.no_grad()
    def draw_weights(self) -> None:
        for layer in (self.whitening, self.head, *self.layers(nn.Conv2d | nn.BatchNorm2d)):
            layer.reset_parameters()
        for conv in self.layers(nn.Conv2d):
            nn.init.dirac_(conv.weight[: conv.in_channels])
        self.head.weight /= self.head.weight.std()

    @torch.no_grad()
    def whiten(self, images: Tensor) -> None:
        patches = functional.unfold(images.float(), 2).transpose(1, 2).flatten(0, 1)
        variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
        filters = (directions / (variances + 5e-4).sqrt()).T.reshape(-1, 3, 2, 2)
        self.whitening.weight.copy_(torch.cat([filters, -filters]))


def muon(
    kernels: list[Tensor], gradients: list[Tensor], momenta: list[Tensor], rate: Tensor
) -> None:
    for kernel, gradient, momentum in zip(kernels, gradients, momenta, strict=True):
        momentum.mul_(0.6).add_(gradient)
        matrix = (gradient + 0.6 * momentum).reshape(len(kernel), -1).bfloat16()
        matrix = matrix / (matrix.norm() + 1e-7)
        for _ in range(3):  # Newton-Schulz steps towards an orthogonal matrix
            gram = matrix @ matrix.T
            matrix = 3.4445 * matrix + (-4.7750 * gram + 2.0315 * gram @ gram) @ matrix
        kernel.mul_(math.sqrt(len(kernel)) / kernel.norm())
        kernel.sub_(rate * matrix.view(kernel.shape).to(kernel.dtype))


def augmented(padded: Tensor, epoch: int) -> Tensor:
    """A random crop of each image. All of them are mirrored in every other epoch."""
    count, side = len(padded), padded.shape[-1] - 2 * MARGIN
    windows = padded.permute(0, 2, 3, 1).unfold(1, side, 1).unfold(2, side, 1)
    rows, columns = torch.randint(2 * MARGIN + 1, (2, count), device=DEVICE)
    crops = windows[torch.arange(count, device=DEVICE), rows, columns]
    return (crops.flip(-1) if epoch % 2 else crops).contiguous(memory_format=LAYOUT)


def train(network, forward, update, images: Tensor, labels: Tensor, epochs: int, size: int) -> None:
    network.train()
    network.whiten(images[:5000])
    mirrored = torch.rand(len(images), 1, 1, 1, device=DEVICE) < 0.5
    padded = functional.pad(torch.where(mirrored, images.flip(-1), images), [MARGIN] * 4, "reflect")

    steps = len(images) // size
    groups = [
        ([network.whitening.bias], 0.053, WHITENING_BIAS_EPOCHS),
        ([norm.bias for norm in network.layers(nn.BatchNorm2d)], 0.053, epochs),
        ([network.head.weight], 0.67, epochs),
    ]
    settings = [
        {"params": x, "lr": rate, "weight_decay": 2e-6 * size / rate} for x, rate, _ in groups
    ]
    sgd = torch.optim.SGD(settings, momentum=0.85, nesterov=True, fused=True)
    kernels = [conv.weight for conv in network.layers(nn.Conv2d)]
    momenta = [torch.zeros_like(kernel) for kernel in kernels]
    muon_rates = 0.24 * (1 - torch.arange(epochs * steps, device=DEVICE) / (epochs * steps))

    for epoch in range(epochs):
        crops, order = augmented(padded, epoch), torch.randperm(len(images), device=DEVICE)
        for step, chosen in enumerate(order[: steps * size].view(steps, size), epoch * steps):
            logits = forward(crops[chosen], trains_bias=epoch < WHITENING_BIAS_EPOCHS)
            functional.cross_entropy(
                logits, labels[chosen], label_smoothing=0.2, reduction="sum"
            ).backward()
            for group, (_, rate, lasts) in zip(sgd.param_groups, groups, strict=True):
                group["lr"] = rate * max(0, 1 - step / (lasts * steps))
            sgd.step()
            with torch.no_grad():
                update(kernels, [x.grad for x in kernels], momenta, muon_rates[step])
            network.zero_grad()


@torch.no_grad()
def score(network, forward, images: Tensor, labels: Tensor) -> float:
    def logits_of(batch: Tensor) -> Tensor:
        padded = functional.pad(batch, [1] * 4, "reflect")
        views = (batch, 2), (padded[..., :-2, :-2], 1), (padded[..., 2:, 2:], 1)
        return sum(  # a CUDA graph reuses its output, so each is weighted, and copied, at once
            weight * forward(x.contiguous(memory_format=LAYOUT))
            for view, weight in views
            for x in (view, view.flip(-1))
        )

    network.eval()
    logits = torch.cat([logits_of(batch) for batch in images.split(2000)])
    return (logits.argmax(1) == labels).float().mean().item()


def clock() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def main(
    path: str,
    compiled: bool,
    seeds: int,
    widths: tuple[int, ...] = (64, 256, 256),
    epochs: int = 8,
    batch_size: int = 2000,
) -> None:
    def load(side: str) -> tuple[Tensor, Tensor]:
        pixels, labels = (torch.from_numpy(arrays[f"{x}_{side}"]).to(DEVICE) for x in "xy")
        mean, spread = torch.tensor((MEAN, SPREAD), device=DEVICE)
        return ((pixels / 255 - mean) / spread).to(DTYPE).permute(0, 3, 1, 2), labels.long()

    torch.backends.cudnn.benchmark = True
    arrays, network, trials = np.load(path), Network(widths), []
    training, test = load("train"), load("test")
    forward = torch.compile(network, mode="max-autotune") if compiled else network
    update = torch.compile(muon) if compiled else muon
    for seed in range(seeds):
        torch.manual_seed(seed)
        network.draw_weights()
        started = clock()
        train(network, forward, update, *training, epochs, batch_size)
        trained = clock()
        trials.append((score(network, forward, *test), trained - started, clock() - started))
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else "cpu"
    print(json.dumps({"device": device, "trials": trials}))


if __name__ == "__main__":
    main(sys.argv[1], **json.loads(sys.argv[2]))
