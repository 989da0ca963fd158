"""The interval replay buffers: SB3's sampling with cached labels, and sampling with histories."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import DictReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, PyTorchObs, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_delayed.data.batches import Histories, TransitionBatch, map_observations, to_column, to_tensor
from sb3_delayed.data.index import END
from sb3_delayed.data.layout import lay_out_histories
from sb3_delayed.data.normalization import normalize_without_clipping
from sb3_delayed.data.sampling import group_by_interval, sample_indices
from sb3_delayed.data.storage import IntervalStorage, take_steps

#: maps flat indices and a normalizer to normalized rewards
type RewardFunction = Callable[[np.ndarray, VecNormalize | None], np.ndarray]


@dataclass
class _Request:
    """What ``sample_transitions`` passes around ``sample`` and ``_get_samples``, whose signatures are SB3's."""

    rows: np.ndarray
    flat: np.ndarray
    gamma: float
    n_steps: int
    get_rewards: RewardFunction
    sampled: tuple[np.ndarray, np.ndarray] | None = None  # the flat indices of each transition's first and last step


class IntervalReplayBuffer(IntervalStorage):
    """
    SB3's ``ReplayBuffer`` for delayed rewards. It takes the same arguments.

    ``sample`` returns ``labels`` as the rewards. ``sample_intervals`` returns the environment's rewards, and each
    transition's history.
    """

    __module__ = "sb3_delayed"  # pickles name the public path

    #: the n-step returns of ``sample``; the algorithm sets both
    n_steps: int = 1
    gamma: float = 0.99
    #: how many batches of labels have been sampled, which sets the pace of the reward model
    batch_count = 0
    _request: _Request | None = None

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Sample transitions uniformly, as SB3 does, with their labels as rewards. Waiting steps are left out."""
        if self._request is not None:
            return self._get_samples(self._request.rows, env=env)
        if self.index.waiting_row_count == 0:
            return super().sample(batch_size, env=env)
        self._register_direct_writes()
        index = self.index
        positions = np.random.randint(0, max(index.settled_row_count - (self.n_steps - 1), 1), batch_size)
        return self._get_samples((index.next_row - index.stored_row_count + positions) % self.buffer_size, env=env)

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Any:
        request = self._request
        if request is not None and batch_inds is request.rows:
            flat = request.flat
        else:
            env_indices = np.random.randint(0, self.n_envs, len(batch_inds))
            flat = np.asarray(batch_inds) % self.buffer_size * self.n_envs + env_indices
        if request is None:
            self.batch_count += 1
            self._register_direct_writes()
            if self.rewards is not self.labels and (self.rewards.take(flat) != self.indexed_rewards.take(flat)).any():
                self.apply_reward_edits()
            request = _Request(batch_inds, flat, self.gamma, self.n_steps, self.get_labels)

        if request.n_steps == 1:
            final, rewards, discounts = flat, request.get_rewards(flat, env), None
        else:
            self.synchronize()
            window, counts = self.index.look_ahead(self.index.from_flat(flat), request.n_steps)
            window, distances = self.index.to_flat(window), np.arange(request.n_steps)
            weights = request.gamma**distances * (distances < counts[:, None])
            rewards = (request.get_rewards(window.ravel(), env).reshape(window.shape) * weights).sum(axis=1)
            final, discounts = window[:, -1], self._to_tensor((request.gamma ** counts[:, None]).astype(np.float32))
        request.sampled = flat, final
        samples_class: Any = DictReplayBufferSamples if isinstance(self.observations, dict) else ReplayBufferSamples
        return samples_class(
            observations=self._to_observations(take_steps(self.observations, flat), env),
            actions=self._to_tensor(take_steps(self.actions, flat)),
            next_observations=self._to_observations(self.take_next_observations(final), env),
            dones=self._to_tensor((self.dones.take(final) * (1 - self.timeouts.take(final)))[:, None]),
            rewards=self._to_tensor(rewards.astype(np.float32, copy=False)[:, None]),
            discounts=discounts,
        )

    def _to_tensor(self, array: np.ndarray) -> th.Tensor:
        return self.to_torch(array, copy=False)  # indexing has copied it already

    def _to_observations(self, observations: Any, env: VecNormalize | None) -> PyTorchObs:
        return map_observations(self._to_tensor, self._normalize_obs(observations, env))

    def get_labels(self, flat: np.ndarray, env: VecNormalize | None) -> np.ndarray:
        """Return the normalized label of each step."""
        return self._normalize_reward(self.labels.take(flat)[:, None], env)[:, 0]

    def get_rewards(self, flat: np.ndarray, env: VecNormalize | None) -> np.ndarray:
        """Return the normalized reward of each step. The reward of an interval of several steps is not clipped."""
        rewards = self.indexed_rewards.take(flat)[:, None]
        if env is None:
            return rewards[:, 0]
        is_delayed = (self.index.flags.take(flat) & END > 0) & (self.index.offsets.take(flat) > 0)
        unclipped, clipped = normalize_without_clipping(rewards, env), self._normalize_reward(rewards, env)
        return np.where(is_delayed, unclipped[:, 0], clipped[:, 0])

    def sample_transitions(
        self, indices: np.ndarray, env: VecNormalize | None, gamma: float, n_steps: int, get_rewards: RewardFunction
    ) -> tuple[TransitionBatch, np.ndarray, np.ndarray]:
        """
        Return the transitions that start at the stream indices ``indices``, by way of ``sample``.

        A subclass that overrides ``sample`` or ``_get_samples`` can transform them, or select others.

        :param get_rewards: supplies the rewards, in place of ``get_labels``
        :return: the batch, and the flat indices of each transition's first and last step
        """
        flat = self.index.to_flat(indices)
        self._request = request = _Request(flat.astype(np.int64) // self.n_envs, flat, gamma, n_steps, get_rewards)
        try:
            batch = TransitionBatch.from_samples(self.sample(len(indices), env=env), gamma)
        finally:
            self._request = None
        if request.sampled is None or len(request.sampled[0]) != len(batch.rewards):
            raise ValueError(
                f"{type(self).__name__}.sample() does not return the rows of one call of super()._get_samples(), so "
                "their intervals are unknown. Call that method, or use an HC algorithm with objective='spread'."
            )
        return batch, *request.sampled

    def sample_history_indices(self, batch_size: int, overlap: int = 0) -> np.ndarray:
        """Sample stream indices uniformly from the steps whose histories are stored, or from all if none is."""
        self.synchronize()
        indices = sample_indices(self.index, batch_size, partial(self.index.has_history, overlap=overlap))
        if len(indices) == 0:  # the intervals are longer than the buffer, so histories start at its oldest step
            return sample_indices(self.index, batch_size, partial(np.ones_like, dtype=bool))
        return indices

    def sample_intervals(
        self, batch_size: int, env: VecNormalize | None = None, gamma: float = 0.99, n_steps: int = 1, overlap: int = 0
    ) -> TransitionBatch:
        """
        Sample transitions with their histories. Every transition whose history is still stored is equally likely.

        :param batch_size: number of transitions
        :param env: the normalization to apply, if any
        :param gamma: the discount factor
        :param n_steps: how many steps a transition spans, at most
        :param overlap: how many steps before its interval a history includes
        """
        indices = self.sample_history_indices(batch_size, overlap)
        flat = self.index.to_flat(indices)
        if (self.rewards.take(flat) != self.indexed_rewards.take(flat)).any():
            self.apply_reward_edits()
        return self.get_history_batch(group_by_interval(self.index, indices), env, gamma, n_steps, overlap)

    def get_history_batch(
        self, indices: np.ndarray, env: VecNormalize | None, gamma: float, n_steps: int, overlap: int
    ) -> TransitionBatch:
        """Return the transitions that start at the stream indices ``indices``, with their histories."""
        index, device = self.index, self.device
        batch, flat, final = self.sample_transitions(indices, env, gamma, n_steps, self.get_rewards)
        indices = index.from_flat(flat)
        layout = lay_out_histories(index, indices, indices if final is flat else index.from_flat(final), overlap)
        rows, mask = index.to_flat(layout.sequences.indices), layout.sequences.mask
        interval_rewards = normalize_without_clipping(self.indexed_rewards.take(index.to_flat(layout.last)), env)
        histories = Histories(
            observations=self._to_observations(take_steps(self.observations, rows), env),
            actions=to_tensor(take_steps(self.actions, rows), device),
            mask=None if mask is None else to_column(mask, device),
            shapes=layout.sequences.shapes,
            prefix_index=to_tensor(layout.prefix_index, device),
            next_prefix_index=to_tensor(layout.next_prefix_index, device),
            interval_index=to_tensor(layout.interval_index, device),
            interval_rewards=to_column(interval_rewards * layout.has_reward, device),
            has_reward=to_column(layout.has_reward, device),
        )
        return batch._replace(histories=histories)


class DictIntervalReplayBuffer(IntervalReplayBuffer, DictReplayBuffer):
    """``IntervalReplayBuffer`` for Dict observations."""

    __module__ = "sb3_delayed"
