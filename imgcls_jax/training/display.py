"""What the terminal shows during training: a progress bar, and a line for each epoch."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from imgcls_jax.experiment import Experiment
from imgcls_jax.runtime import cluster, terminal
from imgcls_jax.training.trainer import Trainer


@contextmanager
def progress_bar(trainer: Trainer) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with the number of steps done."""
    with terminal.progress(trainer.experiment.epochs * trainer.steps_per_epoch) as bar:
        yield _progress_reporter(trainer, bar)


def epoch_line(experiment: Experiment, row: dict[str, float], is_best: bool) -> str:
    line = f"epoch {row['epoch']:{len(str(experiment.epochs))}}/{experiment.epochs}"
    for part in ("train", "validation"):
        if f"{part}_loss" in row:
            line += f"  {part} {row[f'{part}_loss']:.4f} {row[f'{part}_accuracy']:7.2%}"
    criterion, is_validated = experiment.keep_best, "validation_loss" in row
    if is_validated and criterion not in ("loss", "accuracy"):
        line += f"  {criterion} {row[f'validation_{criterion}']:.4f}"
    return f"{line}  {row['seconds']:.1f} s" + "  best" * (is_best and is_validated)


def _progress_reporter(trainer: Trainer, bar: Callable[[int, str], None]) -> Callable[[int], None]:
    epochs = trainer.experiment.epochs
    marks: list[tuple[int, float]] = []

    def report(step: int) -> None:
        now = time.perf_counter()
        if len(marks) < 2:  # the clock starts at the second report, once compilation is over
            marks.append((step, now))
        elif step > marks[1][0] and cluster.is_main_process():
            steps_per_second = (step - marks[1][0]) / (now - marks[1][1])
            left = round((epochs * trainer.steps_per_epoch - step) / steps_per_second)
            epoch = min(step // trainer.steps_per_epoch + 1, epochs)
            speed = f"{steps_per_second * trainer.batch_size:,.0f} images/s"
            bar(step, f"epoch {epoch}/{epochs}, {speed}, {timedelta(seconds=left)} left")

    return report
