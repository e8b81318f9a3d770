"""The benchmark's command line, table and plot."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import tyro

from imgcls_jax.benchmark.entries import OURS, own_entries, peer_entries
from imgcls_jax.benchmark.race import SHARED, matrix_product_ceiling, one_gpu, race
from imgcls_jax.cli.output import parse, plain_errors, report
from imgcls_jax.errors import UserError
from imgcls_jax.reports.drawing import BLUE, figure
from imgcls_jax.runtime import devices, files, outputs, terminal
from imgcls_jax.runtime.text import table


@dataclass(frozen=True)
class Flags:
    experiments: tyro.conf.Positional[tuple[str, ...]] = ("cifar10_vgg",)
    """Names of experiments, or paths of scripts."""
    data: str | None = None
    """In place of each experiment's own."""
    batch_size: int | None = None
    """In place of each experiment's own."""
    image_size: int | None = None
    """In place of each experiment's own."""
    peers: bool = False
    """Also time Keras and PyTorch."""
    peer_python: str | None = None
    """The interpreter that has Keras and PyTorch, if it is not this one."""
    rounds: int = 5
    """Turns for each contender, of at least a second each."""
    trace: bool = False
    """Save a profiler trace of our loop, for Perfetto or XProf."""
    out: Path | None = None
    """A new folder for throughput.json and throughput.png. None: runs/throughput/TIME."""
    json: bool = False
    """Print JSON."""


def main(scripts: Path, args: list[str] | None = None) -> None:
    """`scripts` is the folder in which an experiment's name is looked up."""
    with plain_errors():
        flags = parse(Flags, args)
        with outputs.new_folder(flags.out, "throughput") as out:
            report(benchmark(flags, scripts, out), _as_text, flags.json)


def benchmark(flags: Flags, scripts: Path, out: Path) -> dict[str, Any]:
    if flags.rounds < 1:
        raise UserError(f"--rounds must be at least 1, not {flags.rounds}.")
    os.environ.update(SHARED | one_gpu())
    changes = {name: getattr(flags, name) for name in ("data", "batch_size", "image_size")}
    changes = {name: value for name, value in changes.items() if value is not None}
    peer_python = flags.peer_python or (sys.executable if flags.peers else None)
    entries, rows = own_entries() | (peer_entries(peer_python) if peer_python else {}), {}
    for name in flags.experiments:
        script = Path(name) if name.endswith(".py") else scripts / f"{name}.py"
        trace = out / "traces" / script.stem if flags.trace else None
        rows[script.stem] = race(script, changes, flags.rounds, entries, trace)
    result = {
        "device": devices.describe(),
        "precision": devices.resolve_precision("auto"),
        "jax": jax.__version__,
        "ceiling_gflops": matrix_product_ceiling(),
        "experiments": rows,
    }
    files.write_json(out / "throughput.json", result)
    _plot(out / "throughput.png", rows)
    terminal.say(f"Saved in {out}")
    return result


def _as_text(result: dict[str, Any]) -> str:
    ceiling = ", ".join(f"{x:,.0f} in {dtype}" for dtype, x in result["ceiling_gflops"].items())
    parts = [f"{result['device']}, jax {result['jax']}. Matrix-product GFLOP/s: {ceiling}."]
    for name, rows in result["experiments"].items():
        columns = ("ms/step", "Range", "Our lead", "Images/s", "GFLOP/s", "Compile s", "Peak MiB")
        lines = [
            (
                row["contender"],
                f"{row['step_ms']:.4g}",
                f"{min(row['step_ms_by_round']):.4g}-{max(row['step_ms_by_round']):.4g}",
                f"{row['step_ms'] / rows[0]['step_ms']:.2f}x",
                f"{row['images_per_second']:,.0f}",
                f"{row['gflops']:,.0f}",
                f"{row['compile_seconds']:.1f}",
                f"{peak:,.0f}" if (peak := row["peak_device_mib"] or row["peak_host_mib"]) else "-",
                f"{row['inference_images_per_second']:,.0f}",
            )
            for row in rows
        ]
        parts.append(table([(name, *columns, "Inference/s"), *lines]))
    return "\n\n".join(parts)


def _plot(path: Path, experiments: dict[str, list[dict[str, Any]]]) -> None:
    heights = [len(rows) + 3 for rows in experiments.values()]
    with figure(path, 7.5, 0.4 + 0.2 * sum(heights), list(experiments)) as drawing:
        panels = drawing.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
        for axes, (name, rows) in zip(panels, experiments.items(), strict=True):
            rows = sorted(rows, key=lambda row: -row["step_ms"])
            names, times = [row["contender"] for row in rows], [row["step_ms"] for row in rows]
            colours = [BLUE if name.startswith(OURS) else "silver" for name in names]
            axes.bar_label(axes.barh(names, times, color=colours), fmt="{:.4g}", padding=3)
            axes.set(title=f"{name}: ms a step", xlim=(0, 1.15 * times[0]))
