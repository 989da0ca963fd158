"""Sparse, robust Bayesian linear regression of interval rewards on interval sums, by evidence maximization."""

from typing import NamedTuple

import numpy as np

from sb3_delayed.redistribution.state import Statistics

ITERATION_COUNT = 20
#: the most features in one solve
MAX_ACTIVE_COUNT = 128
#: an interval loses weight once its residual exceeds this many typical rewards. A limit in units of the noise would
#: fit the most frequent outcome instead of the mean: the losses of a policy that mostly wins would be outliers
OUTLIER_LIMIT = 3.0
#: the least noise variance, relative to the squared scale of the targets
NOISE_FLOOR = 0.01
#: a feature is pruned unless its squared z-score exceeds this; 1 gives MacKay's update
SPARSITY = 2.0
#: the hyperprior on each prior variance v is proportional to (1 + PRIOR_RATE·v / PRIOR_SHAPE) ** (−PRIOR_SHAPE / 2)
PRIOR_RATE, PRIOR_SHAPE = 100.0, 6.0


class Solution(NamedTuple):
    """A step's reward is ``intercept + weights @ features``, and an interval's noise grows with its length."""

    weights: np.ndarray
    intercept: float
    noise_std: float  # of one step; 0 if the rewards per step are all equal, infinite if there are too few
    unexplained_fraction: float = 1.0  # the noise variance over the squared scale of the rewards


def compute_robust_scale(values: np.ndarray) -> float:
    """Return the 0.8 quantile of the non-zero magnitudes, which is never the largest of two or more; 0 if none."""
    magnitudes = np.abs(values[values != 0])
    rank = int(0.8 * (len(magnitudes) - 1))
    return float(np.partition(magnitudes, rank)[rank]) if len(magnitudes) > 0 else 0.0


def _select_features(
    design: np.ndarray, residuals: np.ndarray, row_weights: np.ndarray, retained: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the features outside ``retained`` that correlate most with the residuals, and their squared norms."""
    squared_norms = row_weights @ design**2
    scores = np.abs((row_weights * residuals) @ design) / np.sqrt(squared_norms + 1e-9 * len(design))
    scores[retained] = 0
    added = np.argsort(-scores)[: min(MAX_ACTIVE_COUNT - len(retained), np.count_nonzero(scores))]
    return added, squared_norms[added]


def solve_regression(sums: np.ndarray, lengths: np.ndarray, rewards: np.ndarray) -> Solution:
    """
    Regress interval rewards on the sums of their steps' features. The result scales with the rewards.

    Each weight has a Gaussian prior with a variance of its own (automatic relevance determination).

    :param sums: (intervals, features): sums of features that have mean 0 and variance 1 over steps
    """
    count, root_lengths = len(rewards), np.sqrt(lengths)
    all_weights, median = np.zeros(sums.shape[1]), float(np.median(rewards / lengths))
    targets = (rewards / lengths - median) * root_lengths
    rounding_errors = 1e-6 * abs(median) * root_lengths  # of float32
    scale = compute_robust_scale(targets * (np.abs(targets) > rounding_errors))
    if count < 3 or scale == 0:
        return Solution(all_weights, median, np.inf if count < 3 else 0.0)
    design, targets = sums / root_lengths[:, None], targets / scale
    residual_limit = OUTLIER_LIMIT * max(compute_robust_scale(rewards / root_lengths) / scale, 1)

    active, priors, noise, residuals = np.zeros(0, int), np.zeros(0), 0.1, targets
    for iteration in range(ITERATION_COUNT):
        row_weights = np.maximum(1, np.abs(residuals) / residual_limit) ** -4
        # The intercept has a flat prior: project it out.
        projection = row_weights * root_lengths / (row_weights @ lengths)
        if iteration == 0 or (design.shape[1] > MAX_ACTIVE_COUNT and iteration in (5, 10)):
            retained = np.argsort(-priors)[: MAX_ACTIVE_COUNT // 2]
            centered = design - np.outer(root_lengths, projection @ design)
            added, squared_norms = _select_features(centered, residuals, row_weights, active[retained])
            initial_prior = (1 if iteration == 0 else noise) * count / max(squared_norms.sum(), 1e-9)
            active, priors = np.r_[active[retained], added], np.r_[priors[retained], np.full(len(added), initial_prior)]
        inputs = design[:, active] - np.outer(root_lengths, projection @ design[:, active])
        outputs = targets - root_lengths * (projection @ targets)

        # The posterior, in coordinates where the prior is the identity.
        prior_stds = np.sqrt(priors / noise)
        whitened = inputs * prior_stds * np.sqrt(row_weights)[:, None]
        covariance = np.linalg.inv(whitened.T @ whitened + np.eye(len(active)))
        weights = prior_stds * (covariance @ (whitened.T @ (np.sqrt(row_weights) * outputs)))
        effective_counts, residuals = np.maximum(1 - covariance.diagonal(), 1e-12), outputs - inputs @ weights

        free_count = max(count - 1 - effective_counts.sum(), 0)
        noise = max((row_weights @ residuals**2 + 0.1 * noise) / (free_count + 0.1), NOISE_FLOOR)
        penalties = effective_counts * (1 + (SPARSITY - 1) * min(1, iteration / 10))
        if iteration >= 5:  # any earlier, it would prune the large weights that a difference of potentials needs
            penalties += PRIOR_RATE * priors / (1 + PRIOR_RATE * priors / PRIOR_SHAPE)
        priors = weights**2 / penalties + 1e-14

    all_weights[active] = weights * (np.abs(weights) > 1e-6) * scale
    intercept = median + projection @ (scale * targets - design @ all_weights)
    return Solution(all_weights, float(intercept), scale * float(np.sqrt(noise)), float(noise))


class RunningCoefficient(Statistics):
    """
    The least-squares coefficient of one input, clipped to [0, 1], in which recent updates count most.

    :param value: the coefficient before the first update
    :param horizon: about how many updates it remembers, once there have been three times as many
    """

    def __init__(self, value: float, horizon: int) -> None:
        self._horizon, self.value, self.count, self.moments = horizon, value, 0, np.zeros(2)

    def update(self, inputs: np.ndarray, targets: np.ndarray, count: int = 1) -> None:
        """Include pairs of an input and a target, which stand for ``count`` updates."""
        self.count += count
        decay = max(1 - max(3 / self.count, 1 / self._horizon), 0.5) ** count
        self.moments = decay * self.moments + [inputs @ targets, inputs @ inputs]
        if self.moments[1] > 0:
            self.value = float(np.clip(self.moments[0] / self.moments[1], 0, 1))
