"""Iterative Relative Credit Refinement (Gangwani et al., 2020), by interval as in appendix D.2."""

from typing import Any

import numpy as np
from stable_baselines3 import SAC
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecNormalize

from sb3_delayed.algorithms.interval_algorithm import IntervalAlgorithm
from sb3_delayed.data.batches import TransitionBatch
from sb3_delayed.data.buffers import IntervalReplayBuffer
from sb3_delayed.data.index import END, USES_MARKS
from sb3_delayed.data.sampling import sample_indices
from sb3_delayed.hc.critic import HistoryTerms
from sb3_delayed.learners.common import Metrics
from sb3_delayed.signatures import inherit_signature
from sb3_delayed.validation import check_boolean


def compute_uniform_rewards(buffer: IntervalReplayBuffer, flat: np.ndarray, env: VecNormalize | None) -> np.ndarray:
    """Return each step's immediate reward, plus its interval's reward divided by the interval's length."""
    index = buffer.index
    last = buffer.get_last_steps(index.get_intervals(index.from_flat(flat)))
    uniform = buffer.get_rewards(last, env) * (index.flags.take(last) & END > 0) / (index.offsets.take(last) + 1)
    return uniform + buffer.get_rewards(flat, env) * (index.flags.take(flat) & END == 0)


class RewardExtremes:
    """The least and greatest interval reward per step in a buffer, cached by block of rows."""

    BLOCK_SIZE = 1024

    def __init__(self) -> None:
        self._source: Any = None

    def __call__(self, buffer: IntervalReplayBuffer) -> tuple[float, float] | None:
        """Return the extremes, or None if no stored step ends an interval."""
        buffer.synchronize()
        index, added_count = buffer.index, int(buffer.index.stops.sum())
        source = (index, (index.next_flags & USES_MARKS).tolist())  # a first mark moves earlier boundaries
        if source != self._source:
            self._source, self._added_count = source, 0
            self._lows, self._highs = np.full((2, -(-index.row_count // self.BLOCK_SIZE)), [[np.inf], [-np.inf]])
        new_rows = np.arange(max(self._added_count, added_count - index.row_count), added_count) % index.row_count
        self._added_count, size = added_count, self.BLOCK_SIZE * index.n_envs
        for block in set((new_rows // self.BLOCK_SIZE).tolist()):
            flat = block * size + np.flatnonzero(index.flags[block * size : (block + 1) * size] & END)
            rewards = buffer.rewards.take(flat) / (index.offsets[flat] + 1)
            self._lows[block], self._highs[block] = rewards.min(initial=np.inf), rewards.max(initial=-np.inf)
        low, high = float(self._lows.min()), float(self._highs.max())
        return (low, high) if low <= high else None


@inherit_signature
class IRCR(IntervalAlgorithm, SAC):
    """
    SAC in which each step's reward is its interval's reward divided by the interval's length.

    It takes every argument of SB3's ``SAC``, and this keyword.

    :param rescale: map those rewards to [0, 1] by the buffer's extremes, as IRCR does; False is the uniform split
    """

    def __init__(
        self, policy: str | type[BasePolicy], env: GymEnv | str | None, *args: Any, rescale: bool = True, **kwargs: Any
    ) -> None:
        self.rescale = rescale
        super().__init__(policy, env, *args, **kwargs)

    def _setup_model(self) -> None:
        check_boolean("rescale", self.rescale)
        super()._setup_model()
        self._extremes = RewardExtremes()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_extremes"]

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """Take ``gradient_steps`` updates, on steps whose intervals have received their rewards."""
        self._train_on(self._sample_batch, gradient_steps, batch_size)

    def _sample_batch(self, batch_size: int) -> tuple[TransitionBatch, HistoryTerms, Metrics]:
        buffer, env = self.replay_buffer, self._vec_normalize_env
        buffer.synchronize()
        indices = sample_indices(buffer.index, batch_size, buffer.index.has_interval_reward)
        if len(indices) == 0:
            indices = buffer.sample_history_indices(batch_size)
        batch = buffer.sample_transitions(indices, env, self.gamma, self.n_steps, self._compute_labels)[0]
        return batch, HistoryTerms(), {}

    def _compute_labels(self, flat: np.ndarray, env: VecNormalize | None) -> np.ndarray:
        if not self.rescale:
            return compute_uniform_rewards(self.replay_buffer, flat, env)
        low, high = self._extremes(self.replay_buffer) or (0.0, 0.0)
        return (compute_uniform_rewards(self.replay_buffer, flat, None) - low) / (high - low or 1.0)
