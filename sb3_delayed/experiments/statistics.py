"""Means, interquartile means and relative performance, with bootstrap intervals over seeds."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

#: reduces one array for each task, with seeds on the last axis
Statistic = Callable[[Sequence[np.ndarray]], np.ndarray]


class Estimate(NamedTuple):
    """
    A point estimate with its confidence interval.

    :param value: the point estimate
    :param interval: the 95% confidence interval, or None if it cannot be computed, as with fewer than two seeds
    """

    value: float
    interval: tuple[float, float] | None


def compute_mean(task_scores: Sequence[np.ndarray]) -> np.ndarray:
    """
    Return the mean over tasks of the mean over seeds.

    :param task_scores: one array per task, with seeds on the last axis
    """
    return np.mean([scores.mean(axis=-1) for scores in task_scores], axis=0)


def compute_iqm(task_scores: Sequence[np.ndarray]) -> np.ndarray:
    """
    Return the interquartile mean: the mean of all runs without the top and bottom 25%, rounded down.

    :param task_scores: one array per task, with seeds on the last axis
    """
    return stats.trim_mean(np.concatenate(task_scores, axis=-1), 0.25, axis=-1)


def bootstrap_estimate(statistic: Statistic, samples: Sequence[np.ndarray]) -> Estimate:
    """
    Compute a statistic and its percentile bootstrap interval, resampling the seeds within each sample.

    :param statistic: the function that reduces the samples
    :param samples: one array of scores per task
    """
    value = float(statistic(samples))
    if min(map(len, samples)) < 2:
        return Estimate(value, None)
    low, high = stats.bootstrap(
        samples, lambda *resamples, axis: statistic(resamples), method="percentile", rng=np.random.default_rng(0)
    ).confidence_interval
    return Estimate(value, (float(low), float(high)))


def find_threshold_step(
    statistic: Statistic, steps: np.ndarray, ratios: Sequence[np.ndarray], threshold: float
) -> float:
    """
    Return the first of ``steps`` at which a statistic of the runs reaches ``threshold``, or infinity if none does.

    :param statistic: the function that reduces the runs
    :param steps: the steps of the evaluations, in increasing order
    :param ratios: one ``(evaluations, seeds)`` array per task: the returns over the reference's mean score
    :param threshold: the relative performance to reach
    """
    return float(np.min(steps[statistic(ratios) >= threshold].astype(float), initial=np.inf))


def estimate_relative_performance(
    statistic: Statistic, scores: Sequence[np.ndarray], references: Sequence[np.ndarray]
) -> Estimate:
    """
    Estimate a statistic of the scores divided by the reference's mean score on the same task.

    With ``compute_mean``, this is appendix D.5 of the paper. The reference's seeds are resampled too.

    :param statistic: the function that reduces the ratios
    :param scores: an array for each task, with the task's offset added
    :param references: the reference method's scores, in the same layout
    """

    def compute_ratio_statistic(samples: Sequence[np.ndarray]) -> np.ndarray:
        pairs = zip(samples[: len(scores)], samples[len(scores) :], strict=True)
        return statistic([method_scores / reference.mean(axis=-1, keepdims=True) for method_scores, reference in pairs])

    if min(reference.min() for reference in references) <= 0:  # a resampled divisor could be zero or negative
        return Estimate(float(compute_ratio_statistic([*scores, *references])), None)
    return bootstrap_estimate(compute_ratio_statistic, [*scores, *references])
