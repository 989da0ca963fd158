"""The mixin that adds reward redistribution, or the paper's Eq. 8, to an off-policy algorithm."""

import warnings
from typing import Any, cast

import numpy as np
import torch as th
from sb3_contrib import QRDQN
from stable_baselines3 import DQN
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, RolloutReturn, TrainFreq
from stable_baselines3.common.utils import update_learning_rate

from sb3_delayed.algorithms import migration
from sb3_delayed.algorithms.interval_algorithm import IntervalAlgorithm
from sb3_delayed.algorithms.redistribution import make_redistributor, record_selection, record_training
from sb3_delayed.data.batches import TransitionBatch, map_observations, to_tensor
from sb3_delayed.data.episode import Episode, store_episodes
from sb3_delayed.data.normalization import get_reward_scale
from sb3_delayed.hc.critic import MAX_RECOMMENDED_LENGTH, HistoryCritic, HistoryTerms
from sb3_delayed.learners.common import Metrics
from sb3_delayed.learners.operations import Operations
from sb3_delayed.networks.encoder import StepEncoder
from sb3_delayed.networks.history import History
from sb3_delayed.networks.history_model import HistoryModel
from sb3_delayed.redistribution.intervals import get_stored_intervals
from sb3_delayed.redistribution.labeler import RewardLabeler
from sb3_delayed.redistribution.redistributor import RewardRedistributor
from sb3_delayed.validation import check_boolean, check_choice, check_non_negative

OBJECTIVES = ("spread", "paper")
DIAGNOSTICS_PERIOD = 20  # updates


class OffPolicyRedistributionMixin(IntervalAlgorithm):
    """
    Put it before an off-policy algorithm in a class's bases: ``class HCQRDQN(OffPolicyRedistributionMixin, QRDQN)``.

    It adds the keywords that ``HCSAC`` describes. The model then holds either a ``redistributor``, whose labels
    ``replay_buffer.sample()`` returns to any ``train()``, or under ``objective="paper"`` the history terms of Eq. 8.
    """

    redistributor: RewardRedistributor | None
    _has_trained_history = False

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        *args: Any,
        history: History = "singleton",
        history_kwargs: dict[str, Any] | None = None,
        reg_coef: float | None = None,
        objective: str = "spread",
        overlap: int = 0,
        detect_prizes: bool = True,
        **kwargs: Any,
    ) -> None:
        self.history = history
        self.history_kwargs = history_kwargs
        self.reg_coef = reg_coef
        self.objective = objective
        self.overlap = overlap
        self.detect_prizes = detect_prizes
        self._trained_normalized = False  # whether H has been trained on the output of a VecNormalize
        self._labeler: RewardLabeler | None = None
        super().__init__(policy, env, *args, **kwargs)

    def _setup_model(self) -> None:
        check_choice("objective", self.objective, OBJECTIVES)
        check_boolean("detect_prizes", self.detect_prizes)
        if self.reg_coef is not None:
            self.reg_coef = check_non_negative("reg_coef", self.reg_coef)
        self.redistributor = None
        super()._setup_model()
        if self.objective == "paper":
            self._setup_history_critic()
        else:
            self.redistributor = make_redistributor(self)
            self.redistributor.is_frozen = self.reg_coef == 0

    def _setup_history_critic(self) -> None:
        self._require_learner()
        with th.random.fork_rng(devices=[]):  # so that the base algorithm gets the random numbers that it would in SB3
            encoder = StepEncoder.from_policy(self.policy)
            history_model = HistoryModel(encoder, self.history, self.history_kwargs).to(self.device)
        self._history_critic = HistoryCritic(history_model)
        self.history_target = self._history_critic.target
        self.history_model.optimizer = self._make_optimizer(self.history_model.parameters())

    @property
    def history_model(self) -> HistoryModel:
        """H."""
        return self._history_critic.model if self.redistributor is None else self.redistributor.history_model

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        state_dicts, variables = super()._get_torch_save_params()
        own = "history_target" if self.redistributor is None else "redistributor.optimizer_state"
        return [*state_dicts, "history_model", own, "history_model.optimizer"], variables

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "redistributor", "_history_critic", "_labeler"]

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed as SB3 does, and seed the redistributor."""
        super().set_random_seed(seed)
        if seed is not None and self.redistributor is not None:
            self.redistributor.rng.seed(seed)
            self._labeler = None

    def _update_labels(self, planned_update_count: int = 0) -> None:
        if self.redistributor is not None:
            buffer, labeler = self._get_buffer(), self._labeler
            if labeler is None or labeler.buffer is not buffer or labeler.model is not self.redistributor:
                migration.adopt_normalization(self)
                labeler = self._labeler = RewardLabeler(self.redistributor, buffer)
            labeler.update(planned_update_count)

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> RolloutReturn:
        """Collect steps as SB3 does, and label them."""
        result = super().collect_rollouts(*args, **kwargs)
        self._update_labels()
        if self.redistributor is None and not self._has_trained_history and self.replay_buffer.batch_count > 0:
            self._check_train_override()
        return result

    def _check_train_override(self) -> None:
        if type(self).train is not OffPolicyRedistributionMixin.train and self.num_timesteps > self.learning_starts:
            warnings.warn(
                f"{type(self).__name__}.train() samples the delayed rewards as they are, because objective='paper' "
                "acts only in super().train(). Call that, or pass objective='spread', which works with any train().",
                stacklevel=1,
            )

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """
        Update the networks.

        :param gradient_steps: number of updates
        :param batch_size: number of transitions in each
        """
        # DQN and QR-DQN update their targets in _on_step, which only learn() calls.
        if self._has_logged_episodes and not self._is_learning and isinstance(self, (DQN, QRDQN)):
            for _ in range(gradient_steps):
                self._train_networks(1, batch_size)
                for _ in range(cast(TrainFreq, self.train_freq).frequency):
                    self._on_step()
        else:
            self._train_networks(gradient_steps, batch_size)

    def _train_networks(self, gradient_steps: int, batch_size: int) -> None:
        if self.redistributor is not None:
            self._update_labels(gradient_steps)
            self._train_on_labels(gradient_steps, batch_size)
            record_training(self.redistributor, self.logger)
        else:
            self._has_trained_history, self._trained_normalized = True, self._vec_normalize_env is not None
            update_learning_rate(self.history_model.optimizer, self.lr_schedule(self._current_progress_remaining))
            self._train_on(self._sample_with_history_terms, gradient_steps, batch_size, self.history_model.optimizer)

    def _sample_with_history_terms(self, batch_size: int) -> tuple[TransitionBatch, HistoryTerms, Metrics]:
        batch = self._sample_histories(batch_size)
        assert batch.histories is not None
        if batch.histories.shapes[0][1] - self.overlap > MAX_RECOMMENDED_LENGTH:
            warnings.warn(
                f"objective='paper' learns poorly from intervals of over {MAX_RECOMMENDED_LENGTH} steps: pass "
                "objective='spread'.",
                stacklevel=1,
            )
        reg_coef = self.history_model.network.default_reg_coef if self.reg_coef is None else self.reg_coef
        terms, metrics = self._history_critic(batch.histories, reg_coef, self._n_updates % DIAGNOSTICS_PERIOD == 1)
        return batch, terms, metrics

    def _on_step(self) -> None:
        super()._on_step()
        if self.redistributor is not None or not isinstance(self, DQN):
            return
        if self._n_calls % max(self.target_update_interval // self.n_envs, 1) == 0:  # Ĥ moves with the target network
            Operations().update_targets([(self.history_model, self.history_target)], self.tau)

    def dump_logs(self) -> None:
        """Write the logs, with the redistributor's selection and its held-out scores."""
        if self.redistributor is not None:
            record_selection(self.redistributor, self.logger)
        super().dump_logs()

    def credit(self, observations: Any, actions: Any) -> np.ndarray:
        """
        Return the predicted reward of each step of one interval. With ``overlap``, it is taken to start its episode.

        :param observations: its n + 1 observations, before any ``VecNormalize``: an array or a list, or for Dict
            observations a list of dicts or a dict of arrays
        :param actions: its n actions, as the environment received them
        :return: n credits, in the environment's reward units
        """
        env = self._vec_normalize_env
        if self._trained_normalized and env is None:
            raise ValueError(
                "This model was trained under VecNormalize, and credit() needs the same statistics: "
                "load it with env=VecNormalize.load(path, venv)."
            )
        episode = Episode(observations, actions, np.zeros(len(actions)))
        buffer = store_episodes([episode], self.observation_space, self.action_space, checks_bounds=False)
        batch = buffer.gather_intervals(get_stored_intervals(buffer, slice(None)), 0)[0]
        if self.redistributor is not None:
            migration.adopt_normalization(self)
            return self.redistributor.predict_rewards(batch)[0]
        obs = map_observations(
            lambda array: to_tensor(array, self.device), buffer._normalize_obs(batch.observations, env)
        )
        increments = self._history_critic.compute_increments(obs, to_tensor(batch.actions, self.device), self.overlap)
        return increments.cpu().numpy() * get_reward_scale(env)
