"""The alternative to redistribution: a model of an interval's reward from its last transition alone."""

import numpy as np

from sb3_delayed.data.batches import IntervalBatch
from sb3_delayed.redistribution.features import TransitionFeatures
from sb3_delayed.redistribution.linear import LinearModel
from sb3_delayed.redistribution.regression import compute_robust_scale
from sb3_delayed.redistribution.state import Reservoir, Statistics

NEIGHBOR_COUNTS = np.array([1, 4, 16, 64])
CANDIDATE_COUNT = len(NEIGHBOR_COUNTS) + 1
RESERVOIR_CAPACITY = 2048


class LastStepModel(Statistics):
    """
    Predicts the reward that arrives at a transition from that transition, as if the reward were Markov.

    Its candidates are means over several numbers of nearest neighbors and, for terminal transitions, a linear model.
    """

    def __init__(self, features: TransitionFeatures) -> None:
        self._variables = features.transition_variables
        self.reservoir = Reservoir(RESERVOIR_CAPACITY, 1 + self._variables.stop - self._variables.start)
        self.terminal_model = LinearModel(features.factors)
        self.inverse_stds, self.reward_limit = np.zeros(self._variables.stop - self._variables.start - 1), np.inf

    def add_intervals(
        self, batch: IntervalBatch, last: np.ndarray, earlier: np.ndarray, rng: np.random.RandomState
    ) -> None:
        """
        Record each interval's last transition with its reward, and an earlier one with reward 0.

        :param last: (variables, intervals): the variables of the last transitions
        :param earlier: those of one other transition of each interval that has several
        """
        rewards = np.concatenate([batch.rewards, np.zeros(earlier.shape[1])])
        self.reservoir.add(np.column_stack([rewards, np.hstack([last, earlier])[self._variables].T]), rng)
        if batch.terminated.any():
            features = self.terminal_model.compute_features(last[:, batch.terminated])
            lengths, rewards = np.ones(features.shape[1]), batch.rewards[batch.terminated]
            self.terminal_model.add_intervals(features, (features.T, features.T), lengths, rewards, rng)

    def solve(self) -> None:
        """Refit the linear candidate, and the metric of the neighbors."""
        self.terminal_model.solve()
        rewards, inputs = self.reservoir.rows[:, 0], self.reservoir.rows[:, 2:]
        stds = inputs.std(0)
        self.inverse_stds = np.divide(1, stds, out=np.zeros_like(stds), where=stds > 1e-6 * np.abs(inputs.mean(0)))
        self.reward_limit = 10 * compute_robust_scale(rewards) or np.inf

    def predict_reward(self, variables: np.ndarray) -> np.ndarray | None:
        """Return each candidate's prediction for one transition; None if none with its termination flag is stored."""
        query, rows = variables[self._variables], self.reservoir.rows
        is_comparable = rows[:, 1] == query[0]
        if (count := min(np.count_nonzero(is_comparable), NEIGHBOR_COUNTS[-1])) == 0:
            return None
        distances = np.where(is_comparable, np.square(rows[:, 2:] - query[1:]) @ self.inverse_stds**2, np.inf)
        nearest = np.argpartition(distances, count - 1)[:count]
        rewards = rows[nearest[distances[nearest].argsort()], 0].clip(-self.reward_limit, self.reward_limit)
        counts = np.minimum(NEIGHBOR_COUNTS, count)
        means = rewards.cumsum()[counts - 1] / counts
        return np.append(means, self.terminal_model.predict_rewards(variables[:, None]) if query[0] else means[-1])
