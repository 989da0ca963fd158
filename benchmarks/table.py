"""Timings, as rows of a Markdown table."""

from collections.abc import Iterable

import numpy as np

HEADER = "| Benchmark | Candidate | Per second | Ratio (quartiles) |\n|---|---|--:|--:|"


def format_rows(name: str, labels: Iterable[str], speeds: np.ndarray) -> list[str]:
    """
    Format each candidate's overall speed, its ratio to the first candidate's, and that ratio's quartiles by round.

    The total time is used, because a median would leave out occasional work such as refitting.

    :param name: the benchmark's name
    :param labels: the candidates' labels
    :param speeds: operations per second, of shape (rounds, candidates); a candidate's rounds are of one size
    """
    quartiles, totals = np.percentile(speeds / speeds[:, :1], [25, 75], axis=0).T, 1 / np.mean(1 / speeds, axis=0)
    return [
        f"| {name} | {label} | {speed:.{2 if speed < 10 else 0}f} | {speed / totals[0]:.2f} ({low:.2f} to {high:.2f}) |"
        for label, speed, (low, high) in zip(labels, totals, quartiles, strict=True)
    ]
