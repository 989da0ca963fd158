"""The mixin that adds reward redistribution to an on-policy algorithm."""

import pickle
import zlib
from collections.abc import Hashable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_delayed.accelerated import can_accelerate, extract_actor_critic_layers
from sb3_delayed.algorithms.redistribution import (
    explain_action_space_error,
    make_redistributor,
    record_intervals,
    record_selection,
    record_training,
)
from sb3_delayed.algorithms.rollouts import RolloutLabeler, RolloutTracker, add_to_rewards
from sb3_delayed.algorithms.serialization import VersionedAlgorithm
from sb3_delayed.algorithms.training import check_metric
from sb3_delayed.data.episode import make_buffer
from sb3_delayed.data.normalization import include_reward
from sb3_delayed.learners.ppo import train_ppo
from sb3_delayed.networks.history import History
from sb3_delayed.networks.history_model import HistoryModel

#: the most recent steps that the reward model trains on, and the most values that their observations may have
MAX_STORED_STEPS, MAX_STORED_VALUES = 100_000, 2**26
#: however large the observations, this many rollouts are kept
MIN_STORED_ROLLOUTS = 2
#: recorded at import, so that a later patch of the class is called
STOCK_PPO_TRAIN = PPO.train


class OnPolicyRedistributionMixin(VersionedAlgorithm, OnPolicyAlgorithm):
    """
    Put it before an on-policy algorithm in a class's bases: ``class HCA2C(OnPolicyRedistributionMixin, A2C)``.

    It adds the keywords that ``HCPPO`` describes, and replaces the rewards of each rollout with labels.
    """

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        *args: Any,
        history: History = "singleton",
        history_kwargs: dict[str, Any] | None = None,
        overlap: int = 0,
        detect_prizes: bool = True,
        **kwargs: Any,
    ) -> None:
        self.history = history
        self.history_kwargs = history_kwargs
        self.overlap = overlap
        self.detect_prizes = detect_prizes
        with explain_action_space_error():
            super().__init__(policy, env, *args, **kwargs)  # type: ignore[arg-type]

    def _setup_model(self) -> None:
        super()._setup_model()
        self.redistributor = make_redistributor(self)
        step_count = min(MAX_STORED_STEPS, MAX_STORED_VALUES // spaces.flatdim(self.observation_space))
        step_count = max(step_count, MIN_STORED_ROLLOUTS * self.n_steps * self.n_envs)
        saved = vars(self).pop("_tagged_steps", None)
        buffer = saved and pickle.loads(zlib.decompress(saved))
        if buffer is None or buffer.n_envs != self.n_envs or buffer.buffer_size < self.n_steps:
            buffer = make_buffer(step_count, self.observation_space, self.action_space, self.n_envs)
        buffer.tag_ledger.may_have_lost_tags = self.num_timesteps > 0  # the environment may have gone on since the save
        self._labeler = RolloutLabeler(self.redistributor, buffer)
        self._tracker: RolloutTracker | None = None

    @property
    def history_model(self) -> HistoryModel:
        """H."""
        return self.redistributor.history_model

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        state_dicts, variables = super()._get_torch_save_params()
        return [*state_dicts, "history_model", "redistributor.optimizer_state", "history_model.optimizer"], variables

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_labeler", "_tracker"]

    def save(self, *args: Any, **kwargs: Any) -> None:
        """Save the model as SB3 does. If the environment uses tags, the file includes the recent steps."""
        buffer = self._labeler.buffer
        self._tagged_steps = zlib.compress(pickle.dumps(buffer), 1) if buffer.tag_ledger.is_in_use else None
        try:
            super().save(*args, **kwargs)
        finally:
            del self._tagged_steps

    def add_reward(self, tag: Hashable, value: float, env_index: int = 0) -> None:
        """
        Add to the reward of earlier steps, as ``info["tagged_rewards"]`` does, from outside the environment.

        :param tag: their ``info["reward_tag"]``
        :param value: the amount, in the environment's units
        :param env_index: the environment that issued the tag
        """
        buffer = self._labeler.buffer
        buffer.tag_ledger.add_reward(buffer, tag, value, env_index)
        include_reward(self._vec_normalize_env, value, env_index)

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed as SB3 does, and seed the redistributor."""
        super().set_random_seed(seed)
        if seed is not None and "redistributor" in vars(self):
            self.redistributor.rng.seed(seed)

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[int, BaseCallback]:
        if self._tracker is not None:
            self._tracker.check_outside_use()
        resets_env = reset_num_timesteps or self._last_obs is None
        result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)
        if resets_env and self.env is not None:
            tracker = self._track(self.env)
            tracker.break_trajectory(unseen_start=False)
            tracker.start_from(self._last_obs)
        return result

    def _track(self, env: VecEnv) -> RolloutTracker:
        if self._tracker is None or not self._tracker.is_tracking(env, self._labeler.buffer):
            self._tracker = RolloutTracker(env, self._labeler.buffer, self._last_obs)
        return self._tracker

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, *args: Any, **kwargs: Any
    ) -> bool:
        """Collect steps as the base algorithm does. Callbacks see the labels in ``on_rollout_end``."""
        tracker, self._labeler.labeler.model = self._track(env), self.redistributor
        tracker.received_rewards.clear()
        observer = tracker.observe(callback)

        def end_rollout() -> None:
            tracker.flush_steps()
            self._replace_rewards(rollout_buffer, *np.swapaxes(tracker.received_rewards, 0, 1))
            callback.on_rollout_end()

        observer.on_rollout_end = end_rollout
        try:
            is_complete = super().collect_rollouts(env, observer, rollout_buffer, *args, **kwargs)
        except BaseException:  # the environment may have taken a step that was not recorded
            tracker.break_trajectory(unseen_start=True)
            raise
        finally:
            tracker.observer = None
        if not is_complete:
            tracker.flush_steps()
            self._labeler.discard_rollout(len(tracker.received_rewards))
        return is_complete

    def train(self) -> None:
        """Update the policy: on the accelerated path if the base algorithm is PPO, or else by its own ``train``."""
        base_train, policy = super().train, self.policy
        is_unmodified = getattr(base_train, "__func__", None) is STOCK_PPO_TRAIN and type(policy) is ActorCriticPolicy
        if not (
            is_unmodified
            and can_accelerate([policy], [policy.optimizer])
            and (stacks := extract_actor_critic_layers(policy))
        ):
            base_train()
            return
        metrics = train_ppo(self, stacks)
        check_metric("train/loss", metrics["loss"], self.num_timesteps)
        for name, value in metrics.items():
            self.logger.record(f"train/{name}", value)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _replace_rewards(
        self, rollout_buffer: RolloutBuffer, received_rewards: np.ndarray, rewards: np.ndarray
    ) -> None:
        labels = self._labeler.label_rollout(len(rewards))
        if (is_changed := labels != rewards).any():
            normalizer = self._vec_normalize_env
            normalized = labels if normalizer is None else normalizer.normalize_reward(labels)
            add_to_rewards(rollout_buffer, (normalized - received_rewards) * is_changed)
        record_intervals(self._labeler.buffer, self.logger)
        record_selection(self.redistributor, self.logger)
        record_training(self.redistributor, self.logger)
