"""The linear term of the reward model."""

import numpy as np
import torch as th

from sb3_delayed.networks.moments import RunningMoments
from sb3_delayed.redistribution.regression import solve_regression
from sb3_delayed.redistribution.state import Reservoir, Statistics

#: the most intervals that a solve reads
RESERVOIR_CAPACITY = 1024
#: a residual beyond this many standard deviations of the noise is an outlier
RESIDUAL_LIMIT = 10.0


class LinearModel(Statistics):
    """
    Step rewards that are linear in fixed features, fitted in closed form to a reservoir of intervals.

    :param factors: (2, features): the two variables whose product is each feature
    :param has_transfers: whether intervals overlap; see ``IntervalBatch.sum_rows``
    """

    def __init__(self, factors: np.ndarray, has_transfers: bool = False) -> None:
        self._factors, self._has_transfers, count = factors, has_transfers, factors.shape[1]
        self.reservoir = Reservoir(RESERVOIR_CAPACITY, 2 + count * (1 + has_transfers))
        self.moments = RunningMoments(count).double()
        self.observed_range = np.full((2, count), [[np.inf], [-np.inf]])
        self.fitted_range = np.zeros((2, count))
        self.weights, self.intercept = np.zeros(count), 0.0
        #: the standard deviation of one step's noise, and the noise's fraction of the rewards' variance
        self.noise_std, self.unexplained_fraction = np.inf, 1.0

    def compute_features(self, variables: np.ndarray, selected: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the selected features of each row, (features, rows), given its variables, (variables, rows)."""
        left, right = self._factors[:, selected]
        features = variables[left]
        features *= variables[right]
        return features

    def add_intervals(
        self,
        features: np.ndarray,
        sums: tuple[np.ndarray, np.ndarray],
        lengths: np.ndarray,
        rewards: np.ndarray,
        rng: np.random.RandomState,
    ) -> None:
        """
        Record intervals for the next ``solve``.

        :param features: (features, rows): those of all their steps
        :param sums: the result of ``IntervalBatch.sum_rows`` on the features
        """
        self.moments.update(th.from_numpy(features).T)
        low, high = self.observed_range
        self.observed_range = np.array([np.minimum(low, features.min(1)), np.maximum(high, features.max(1))])
        self.reservoir.add(np.column_stack([lengths, rewards, *sums[: 1 + self._has_transfers]]), rng)

    def solve(self, transfer_weight: float = 0.0) -> None:
        """Fit the weights to the reservoir, in which each interval includes ``transfer_weight`` times its transfer."""
        if len(self.reservoir.rows) == 0:
            return
        lengths, rewards, sums = self.reservoir.rows[:, 0], self.reservoir.rows[:, 1], self.reservoir.rows[:, 2:]
        mean, std = self.moments.mean.numpy(), self.moments.var.sqrt().numpy()
        if self._has_transfers:
            sums = sums[:, : len(mean)] + transfer_weight * sums[:, len(mean) :]
        inverse_std = np.divide(1, std, out=np.zeros_like(std), where=std > 1e-6 * np.abs(mean))
        solution = solve_regression((sums - np.outer(lengths, mean)) * inverse_std, lengths, rewards)
        self.weights, self.fitted_range = solution.weights * inverse_std, self.observed_range.copy()
        self.intercept, self.noise_std = solution.intercept - float(self.weights @ mean), solution.noise_std
        self.unexplained_fraction = solution.unexplained_fraction

    def predict_rewards(self, variables: np.ndarray) -> np.ndarray:
        """Return each row's reward. Features are clipped to the range that was fitted, so none extrapolates."""
        active = np.flatnonzero(self.weights)
        low, high = self.fitted_range[:, active, None]
        features = self.compute_features(variables, active)
        np.minimum(np.maximum(features, low, out=features), high, out=features)
        return self.weights[active] @ features + self.intercept

    def clip_residuals(self, residuals: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Clip the residuals of intervals at the size beyond which they are outliers."""
        limits = RESIDUAL_LIMIT * self.noise_std * np.sqrt(lengths)
        return np.minimum(np.maximum(residuals, -limits), limits)
