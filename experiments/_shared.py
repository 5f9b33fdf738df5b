"""Command-line options, table output and figure output that the experiments share."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """Return an argument parser that has the options `--seed` and `--out`."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0, help="the seed of every random draw")
    parser.add_argument("--out", type=Path, default="figures", help="the folder for the figure")
    return parser


def parse_count(text: str) -> int:
    """Parse a command-line value as an integer of at least 1."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def print_table(title: str, table: pd.DataFrame, float_format: str = "{:.4g}") -> None:
    print(f"\n{title}\n{table.to_string(index=False, float_format=float_format.format)}")


def save_figure(figure: Figure, path: Path) -> None:
    """Write `figure` to `path`, creating its parent directories, and close the figure."""
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=200)
    plt.close(figure)
    print(f"\nSaved {path}")


def time_call[T](function: Callable[[], T]) -> tuple[T, float]:
    """Return the result of `function()` and the elapsed time in seconds.

    A `Fit` holds host arrays, so there is no asynchronous device work to wait for.
    """
    start_time = time.perf_counter()
    return function(), time.perf_counter() - start_time


def get_device_name() -> str:
    return jax.devices()[0].device_kind
