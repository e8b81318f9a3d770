"""TensorBoard logging: `Experiment(on_epoch=tensorboard.log_epoch)`. It is an optional extra."""

from pathlib import Path

from tensorboardX import SummaryWriter


def log_epoch(folder: Path, row: dict[str, float]) -> None:
    """Write one epoch's metrics for TensorBoard.

    Args:
        folder: The run's folder. The log goes into its subfolder `tensorboard`.
        row: The epoch's row of metrics.csv.
    """
    # A file's name has only the second that it was opened in, and epochs can be shorter.
    with SummaryWriter(str(folder / "tensorboard"), filename_suffix=f".{row['epoch']:06}") as log:
        for name, value in row.items():
            log.add_scalar(name, value, row["epoch"])
