"""PyTorch as a contender."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import nn

from imgcls_jax.benchmark.torch_layers import make_layers
from imgcls_jax.benchmark.worker import Contender

Step = Callable[[torch.Tensor], None]


def build(
    job: dict[str, Any],
    images: np.ndarray,
    labels: np.ndarray,
    tuned: bool = False,
    bfloat16: bool = False,
    compiled: bool = False,
) -> Contender:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark = tuned
    layout = torch.channels_last if tuned else torch.contiguous_format
    on_host = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous(memory_format=layout)
    pixels = on_host.to(device)
    targets = torch.from_numpy(labels).long().to(device)
    network, (low, high) = job["network"], job["pixel_range"]

    model = nn.Sequential(*make_layers(network["layers"], tuned)).to(device)
    model(pixels[:2].float())  # gives the lazy layers their sizes
    model = model.to(memory_format=layout)
    count = sum(x.numel() for x in model.state_dict().values() if x.is_floating_point())
    make = partial(torch.optim.SGD, momentum=network["momentum"])
    make = partial(torch.optim.Adam) if network["optimizer"] == "adam" else make
    graphed = tuned and device == "cuda"
    capturable = {"capturable": True} if graphed and network["optimizer"] == "adam" else {}
    optimizer = make(model.parameters(), lr=job["learning_rate"], fused=tuned or None, **capturable)
    call = torch.compile(model) if compiled else model
    totals = torch.zeros(2, device=device)

    def forward(batch: torch.Tensor, bfloat16: bool) -> torch.Tensor:
        scaled = batch.contiguous(memory_format=layout) * ((high - low) / 255)
        with torch.autocast(device, torch.bfloat16, enabled=bfloat16, cache_enabled=not graphed):
            return call(scaled + low if low else scaled).float()

    def step(chosen: torch.Tensor) -> None:
        logits, wanted = forward(pixels[chosen], bfloat16), targets[chosen]
        loss = nn.functional.cross_entropy(logits, wanted)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        totals.add_(torch.stack([loss.detach(), (logits.argmax(1) == wanted).sum()]))

    @cache
    def quickest_step() -> Step:
        return _as_cuda_graph(step, job["batch_size"]) if graphed else step

    def train() -> object:
        model.train()
        torch.backends.cuda.matmul.allow_tf32 = tuned  # as JAX does by default
        for chosen in torch.randperm(len(pixels), device=device).view(job["steps"], -1):
            quickest_step()(chosen)
        return totals.tolist()

    def infer(batch_size: int) -> object:
        model.eval()
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        with torch.no_grad():
            batches = (x.to(device, non_blocking=True) for x in on_host.split(batch_size))
            return torch.cat([forward(x, bfloat16=False) for x in batches]).cpu()

    if device == "cpu":
        return Contender(train, infer, count, "cpu", lambda: None)
    name = torch.cuda.get_device_name()
    return Contender(train, infer, count, name, torch.cuda.max_memory_allocated)


def _as_cuda_graph(step: Step, batch_size: int) -> Step:
    """The whole step as one launch, which is how PyTorch keeps a GPU busy with a small network."""
    chosen = torch.arange(batch_size, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # compiling and tuning cannot be recorded
        for _ in range(3):
            step(chosen)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step(chosen)

    def replay(indices: torch.Tensor) -> None:
        chosen.copy_(indices)
        graph.replay()

    return replay
