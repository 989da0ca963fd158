"""The labeling of on-policy rollouts, through a bounded buffer of recent steps."""

from typing import Any

import numpy as np
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.vec_env import VecEnv

from sb3_delayed.algorithms.collection import StreamTracker
from sb3_delayed.data.batches import map_observations
from sb3_delayed.data.buffers import IntervalReplayBuffer
from sb3_delayed.data.episode import make_action_scaler
from sb3_delayed.data.monitoring import insert_final_observations
from sb3_delayed.intervals import REWARD_TAG, TAGGED_REWARDS
from sb3_delayed.redistribution.intervals import compute_labels
from sb3_delayed.redistribution.labeler import RewardLabeler
from sb3_delayed.redistribution.model import RewardModel

#: how many collected steps earn the reward model the work that one off-policy update does
STEPS_PER_UPDATE = 8
#: the same with tags, where the learner gets predictions alone and no residual corrects them
TAGGED_STEPS_PER_UPDATE = 2
#: steps are queued and then stored together, which is faster because the code stays in the processor's cache
MAX_QUEUED_STEPS = 64


def add_to_rewards(buffer: RolloutBuffer, changes: np.ndarray) -> None:
    """Add ``changes``, (time, envs), to a full rollout's rewards, and their effect to its advantages and returns."""
    buffer.rewards += changes
    decays, effect = buffer.gamma * buffer.gae_lambda * (1 - buffer.episode_starts), np.zeros(buffer.n_envs)
    for step in reversed(range(len(changes))):  # GAE is linear in the rewards
        effect += changes[step]
        buffer.advantages[step] += effect
        buffer.returns[step] += effect
        effect *= decays[step]


class RolloutTracker(StreamTracker):
    """
    Stores each step of an on-policy algorithm's rollouts in ``buffer``, in the environment's units.

    :param obs: the observation from which the next step starts, as the algorithm has it
    """

    def __init__(self, env: VecEnv, buffer: IntervalReplayBuffer, obs: Any) -> None:
        self._queued_steps: list[tuple[Any, ...]] = []
        super().__init__(env, buffer)
        self.start_from(obs)
        self._scale_actions = make_action_scaler(buffer.action_space)
        #: the rewards of the present rollout, as the algorithm received them and in the environment's units
        self.received_rewards: list[np.ndarray] = []

    def start_from(self, obs: Any) -> None:
        """Set the observation from which the next step starts."""
        self._obs = map_observations(np.copy, obs) if self._normalizer is None else self._normalizer.get_original_obs()

    def _record_step(self, variables: dict[str, Any]) -> None:
        actions = variables.get("clipped_actions", variables["actions"])
        self.store_step(actions, *(variables[name] for name in ("new_obs", "rewards", "dones", "infos")))

    def store_step(self, actions: Any, new_obs: Any, rewards: np.ndarray, dones: np.ndarray, infos: Any) -> None:
        """Queue copies of the actions that ``env.step`` received and of its result. With tags, store them at once."""
        normalizer = self._normalizer
        raw_rewards = rewards if normalizer is None else normalizer.get_original_reward()
        reward_rows = np.array([rewards, raw_rewards], np.float32)  # a copy: SB3 adds its bootstrap in place
        self.received_rewards.append(reward_rows)
        obs = self._obs
        self.start_from(new_obs)
        next_obs = self._obs
        if any(dones.tolist()):
            unnormalize = None if normalizer is None else normalizer.unnormalize_obs
            next_obs = insert_final_observations(next_obs, dones, infos, unnormalize)
        self._queued_steps.append(
            (obs, next_obs, np.array(actions), reward_rows[1], dones.copy(), list(map(dict, infos)))
        )
        uses_tags = self.buffer.tag_ledger.is_in_use or not set().union(*infos).isdisjoint((REWARD_TAG, TAGGED_REWARDS))
        if uses_tags or len(self._queued_steps) == MAX_QUEUED_STEPS:
            self.flush_steps()

    def flush_steps(self) -> None:
        """Add the queued steps to the buffer."""
        steps, self._queued_steps = self._queued_steps, []
        for obs, next_obs, actions, *result in steps:
            with self.buffer.collect():
                self.buffer.add(copy_dict(obs), copy_dict(next_obs), self._scale_actions(actions), *result)

    def break_trajectory(self, unseen_start: bool) -> None:
        self.flush_steps()
        super().break_trajectory(unseen_start)

    def _handle_reset(self, has_unstored_step: bool) -> None:
        super()._handle_reset(has_unstored_step=False)  # each step is queued as soon as it is recorded


def copy_dict(obs: Any) -> Any:
    """Return a shallow copy of a Dict observation, whose entries ``DictReplayBuffer.add`` replaces."""
    return dict(obs) if isinstance(obs, dict) else obs


class RolloutLabeler:
    """
    Trains a reward model on the recent steps in ``buffer``, and labels the newest ones.

    The steps of an interval that is still open get the model's prediction. When it closes in a later rollout, its
    steps there also make up the difference, so that the learner receives the interval's reward in total. Steps
    that are waiting for a tagged reward get the prediction too, since the learner cannot return to them.
    """

    def __init__(self, model: RewardModel, buffer: IntervalReplayBuffer) -> None:
        self.buffer, self.labeler = buffer, RewardLabeler(model, buffer, is_on_policy=True)
        self._given_labels = np.zeros_like(buffer.labels)

    def label_rollout(self, step_count: int) -> np.ndarray:
        """Return the labels of the newest ``step_count`` rows, (time, envs)."""
        buffer, index = self.buffer, self.buffer.index
        self.labeler.label_new_steps()
        steps_per_update = TAGGED_STEPS_PER_UPDATE if buffer.tag_ledger.is_in_use else STEPS_PER_UPDATE
        self.labeler.advance(-(-step_count * buffer.n_envs // steps_per_update))
        flat = index.get_newest_rows(step_count)
        all_labels, first_steps = self._predict_waiting_steps(step_count), index.from_flat(flat[0])
        labels = all_labels.take(flat)

        intervals = index.get_intervals(first_steps)
        earlier_counts = index.get_prefixes(first_steps).lengths - 1
        for env in np.flatnonzero((earlier_counts > 0) & buffer.is_closed(intervals)):
            earlier = index.to_flat(intervals.first[env] + np.arange(earlier_counts[env]) * index.stride)
            shortfall = np.sum(all_labels.take(earlier) - self._given_labels.take(earlier), dtype=np.float64)
            count = intervals.lengths[env] - earlier_counts[env]
            labels[:count, env] += shortfall / count
        self._given_labels.put(flat, labels)
        return labels

    def _predict_waiting_steps(self, row_count: int) -> np.ndarray:
        """Return the buffer's labels, with predictions for the waiting intervals in the newest ``row_count`` rows."""
        buffer, index = self.buffer, self.buffer.index
        last_steps = buffer.tag_ledger.find_waiting_steps(buffer, row_count)
        if len(last_steps) == 0:
            return buffer.labels
        labels, intervals = buffer.labels.copy(), index.get_prefixes(index.from_flat(last_steps))
        for flat, values in compute_labels(self.labeler.model, buffer, intervals, are_waiting=True):
            labels.put(flat, values)
        return labels

    def discard_rollout(self, step_count: int) -> None:
        """Record that the learner received nothing for the newest ``step_count`` rows."""
        self._given_labels.put(self.buffer.index.get_newest_rows(step_count), 0)
