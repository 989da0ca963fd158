"""The base of every off-policy algorithm here: it collects into an interval buffer and trains through a learner."""

from collections.abc import Hashable, Iterable
from contextlib import nullcontext
from typing import Any, Self

import numpy as np
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback, RolloutReturn
from stable_baselines3.common.vec_env import VecEnv
from torch.optim import Optimizer

from sb3_delayed.algorithms import migration
from sb3_delayed.algorithms.collection import StreamTracker
from sb3_delayed.algorithms.redistribution import explain_action_space_error, record_intervals
from sb3_delayed.algorithms.serialization import VersionedAlgorithm
from sb3_delayed.algorithms.training import (
    BatchSource,
    can_accelerate_model,
    check_metric,
    predict_accelerated,
    run_updates,
)
from sb3_delayed.data.adapters import attach_buffer, check_buffer_class, choose_buffer_class, get_n_step_settings
from sb3_delayed.data.batches import TransitionBatch
from sb3_delayed.data.buffers import IntervalReplayBuffer
from sb3_delayed.data.episode import Episode
from sb3_delayed.data.normalization import include_reward
from sb3_delayed.data.replay import add_episodes
from sb3_delayed.files import File, save_pickle
from sb3_delayed.hc.critic import HistoryTerms
from sb3_delayed.learners import LEARNERS, Learner
from sb3_delayed.learners.accelerated_operations import AcceleratedOperations
from sb3_delayed.learners.common import Metrics
from sb3_delayed.learners.operations import Operations
from sb3_delayed.validation import check_integer

#: recorded at import, so that a later patch of either class is called
STOCK_PREDICT_METHODS = (BaseAlgorithm.predict, DQN.predict)


class IntervalAlgorithm(VersionedAlgorithm, OffPolicyAlgorithm):
    """Put it before an off-policy algorithm of SB3 in a class's bases."""

    replay_buffer: IntervalReplayBuffer
    #: how many steps before its interval a history includes
    overlap: int = 0
    _tracker: StreamTracker | None = None
    _has_logged_episodes = _is_learning = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with explain_action_space_error():
            super().__init__(*args, **kwargs)

    def _setup_model(self) -> None:
        self.overlap = check_integer("overlap", self.overlap, 0)
        buffer_class = self.replay_buffer_class = choose_buffer_class(self.replay_buffer_class, self.observation_space)
        check_buffer_class(buffer_class)
        n_steps = check_integer("n_steps", self.n_steps, 1)
        if buffer_class in (ReplayBuffer, DictReplayBuffer) or issubclass(buffer_class, IntervalReplayBuffer):
            self.n_steps = 1  # these get their n-step returns from IntervalReplayBuffer; SB3 would warn or refuse
        super()._setup_model()
        self.n_steps = n_steps
        # A loaded model's earlier steps are not in its new buffer.
        attach_buffer(self.replay_buffer, self).tag_ledger.may_have_lost_tags |= self.num_timesteps > 0

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_tracker", "_is_learning"]

    def save_replay_buffer(self, path: File) -> None:
        """Save the replay buffer. If the write fails or is interrupted, any previous file stays whole."""
        save_pickle(path, self.replay_buffer)

    def load_replay_buffer(self, path: File, truncate_last_traj: bool = True) -> None:
        """
        Load a replay buffer of any released format, or one that SB3 saved. On an error, the present one is kept.

        :param path: a file that ``save_replay_buffer`` wrote
        :param truncate_last_traj: has no effect: the saved open intervals cannot be continued
        """
        buffer = attach_buffer(migration.load_buffer(path), self)
        buffer.device = self.device
        buffer.truncate_last_trajectory()
        buffer.tag_ledger.may_have_lost_tags = True  # the environment may have gone on since the save
        self.replay_buffer = buffer

    def add_reward(self, tag: Hashable, value: float, env_index: int = 0) -> None:
        """
        Add to the reward of earlier steps, as ``info["tagged_rewards"]`` does, from outside the environment.

        :param tag: their ``info["reward_tag"]``
        :param value: the amount, in the environment's units
        :param env_index: the environment that issued the tag
        """
        buffer, step = self._get_buffer(), self._tracker and self._tracker.unstored_step
        buffer.tag_ledger.add_reward(buffer, tag, value, env_index, step and step[-1])
        include_reward(self._vec_normalize_env, value, env_index)

    def add_episodes(self, episodes: Iterable[Episode]) -> None:
        """
        Put logged episodes in the replay buffer. ``train()`` can then be called without ``learn()``.

        :param episodes: ``Episode`` objects or Minari's ``EpisodeData``, with raw observations and rewards
        """
        add_episodes(self._get_buffer(), episodes, self._vec_normalize_env)
        self._has_logged_episodes = True
        if "_logger" not in vars(self):  # learn() replaces it
            self._logger = Logger(None, [])

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train as the base algorithm's ``learn`` does; ``tb_log_name`` defaults to the name of the class."""
        name = tb_log_name or type(self).__name__
        self._is_learning = True
        try:
            return super().learn(total_timesteps, callback, log_interval, name, reset_num_timesteps, progress_bar)
        finally:
            self._is_learning = False

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[int, BaseCallback]:
        attach_buffer(self.replay_buffer, self).apply_reward_edits()
        if self._tracker is not None:
            self._tracker.check_outside_use()
        resets_env = reset_num_timesteps or self._last_obs is None
        result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)
        if resets_env and self.env is not None:
            self._track(self.env).break_trajectory(unseen_start=False)
        return result

    def _track(self, env: VecEnv) -> StreamTracker:
        buffer = self._get_buffer()
        if self._tracker is None or not self._tracker.is_tracking(env, buffer):
            self._tracker = StreamTracker(env, buffer)
        return self._tracker

    def _get_buffer(self) -> IntervalReplayBuffer:
        """Return ``replay_buffer``, converted if the user has assigned one of SB3's."""
        buffer: Any = self.replay_buffer
        return buffer if isinstance(buffer, IntervalReplayBuffer) else attach_buffer(buffer, self)

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, *args: Any, **kwargs: Any) -> RolloutReturn:
        """Collect steps as SB3 does, and also store the step on which a callback stops training."""
        tracker = self._track(env)
        try:
            result = super().collect_rollouts(env, tracker.observe(callback), *args, **kwargs)
            if not result.continue_training and tracker.unstored_step is not None:
                self._store_transition(*tracker.unstored_step)
        except BaseException:  # the environment may have taken a step that the buffer lacks
            tracker.break_trajectory(unseen_start=True)
            raise
        finally:
            tracker.observer = None
        return result

    def _store_transition(self, replay_buffer: Any, *args: Any, **kwargs: Any) -> None:
        tracker = self._tracker
        if tracker is not None and not tracker.expects_step():  # a callback or an override adds its own transition
            super()._store_transition(replay_buffer, *args, **kwargs)
            return
        with replay_buffer.collect() if isinstance(replay_buffer, IntervalReplayBuffer) else nullcontext():
            super()._store_transition(replay_buffer, *args, **kwargs)
        if tracker is not None:
            tracker.record_store(replay_buffer)

    def dump_logs(self) -> None:
        """Write the logs, with the mean length of the last 100 intervals that received a reward."""
        record_intervals(self._get_buffer(), self.logger)
        super().dump_logs()

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[np.ndarray, Any]:
        """Return the action for an observation, or for a batch of them, as in SB3."""
        base_predict: Any = super().predict
        is_unmodified = getattr(base_predict, "__func__", None) in STOCK_PREDICT_METHODS
        if is_unmodified and (actions := predict_accelerated(self, observation, deterministic)) is not None:
            return actions, state
        return base_predict(observation, state, episode_start, deterministic)

    def _get_learner(self) -> Learner | None:
        """Return the learner that stands in for the base algorithm's ``train``, if there is one."""
        return LEARNERS.get(getattr(super().train, "__func__", None))  # type: ignore[arg-type]

    def _require_learner(self) -> Learner:
        if (learner := self._get_learner()) is None:
            raise ValueError(
                f"{type(self).__name__} needs the update of SAC, TD3, TQC, CrossQ or DQN, and a base class replaces "
                "train(). Use an HC algorithm with objective='spread', which works with any train()."
            )
        return learner

    def _select_operations(self, learner: Learner, *own_optimizers: Optimizer) -> Operations:
        """Return the accelerated operations if the gate accepts the model, and otherwise the plain ones."""
        optimizers = learner.get_optimizers(self)
        if can_accelerate_model(self, [*own_optimizers, *(optimizers if type(optimizers) is list else [optimizers])]):
            return AcceleratedOperations()
        return Operations()

    def _train_on_labels(self, gradient_steps: int, batch_size: int) -> None:
        """Train on ``replay_buffer.sample()``: on the accelerated path, or else by the base algorithm's ``train``."""
        learner = self._get_learner()
        if learner and isinstance(operations := self._select_operations(learner), AcceleratedOperations):
            run_updates(self, learner, operations, self._sample_labels, gradient_steps, batch_size)
            return
        super().train(gradient_steps, batch_size)
        if gradient_steps > 0:  # SB3 logs NaN as the mean of no losses
            for name in self.logger.name_to_value.keys() & ("train/critic_loss", "train/loss"):
                check_metric(name, self.logger.name_to_value[name], self.num_timesteps)

    def _sample_labels(self, batch_size: int) -> tuple[TransitionBatch, HistoryTerms, Metrics]:
        samples = self.replay_buffer.sample(batch_size, env=self._vec_normalize_env)
        return TransitionBatch.from_samples(samples, self.gamma), HistoryTerms(), {}

    def _sample_histories(self, batch_size: int) -> TransitionBatch:
        buffer, env = self.replay_buffer, self._vec_normalize_env
        return buffer.sample_intervals(batch_size, env, *get_n_step_settings(buffer, self), self.overlap)

    def _train_on(self, source: BatchSource, gradient_steps: int, batch_size: int, *own_optimizers: Optimizer) -> None:
        """Train through the learner on batches from ``source``, whose ``HistoryTerms`` may hold ``own_optimizers``."""
        learner = self._require_learner()
        self._get_buffer()
        operations = self._select_operations(learner, *own_optimizers)
        if not isinstance(operations, AcceleratedOperations):
            self.policy.set_training_mode(True)
        run_updates(self, learner, operations, source, gradient_steps, batch_size)

    def _make_optimizer(self, parameters: Any) -> Optimizer:
        """Return an optimizer with the class and options of the policy's."""
        options: dict[str, Any] = {"lr": self.lr_schedule(1), **self.policy.optimizer_kwargs}
        return self.policy.optimizer_class(parameters, **options)
