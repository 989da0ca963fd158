"""RUDDER (Arjona-Medina et al. 2019): PPO on interval rewards that an LSTM has redistributed over their steps."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv

from sb3_delayed.baselines.learned_reward_ppo import LearnedRewardPPO
from sb3_delayed.baselines.return_predictor import ReturnPredictor
from sb3_delayed.baselines.rollouts import Rollout
from sb3_delayed.data.boundaries import split_stream
from sb3_delayed.signatures import inherit_signature
from sb3_delayed.validation import check_boolean, check_integer, check_non_negative


def redistribute_rewards(predictions: np.ndarray, n_steps: int, remaining_reward: float | None) -> np.ndarray:
    """
    Return the credits of an interval's latest steps: each change in the prediction, plus a uniform part of the rest.

    :param predictions: the predicted interval reward after every step of the interval so far
    :param n_steps: how many of the latest steps to credit
    :param remaining_reward: what those credits must add up to, or None while the interval is open
    """
    credits = np.diff(predictions, prepend=0.0)[-n_steps:]
    return credits if remaining_reward is None else credits + (remaining_reward - credits.sum()) / n_steps


@dataclass
class _Interval:
    """The steps so far of an interval, which may last for several rollouts."""

    steps: th.Tensor  # (time, features)
    is_complete: bool  # its first step was seen
    credited: float = 0.0


class _Span(NamedTuple):
    """The part of an interval that lies in the current rollout."""

    interval: _Interval
    env: int
    start: int
    stop: int


@inherit_signature
class RUDDER(LearnedRewardPPO):
    """
    PPO with return decomposition. Takes every argument of ``PPO``, and these keywords.

    :param policy: ``"MlpPolicy"``, ``"MultiInputPolicy"`` or a policy class
    :param env: the environment, or its id
    :param lstm_size: the number of LSTM cells
    :param use_states: give the LSTM every state as well as its change; otherwise only each interval's first
    :param aux_coef: the weight of the mean error over all steps, beside the last step's error
    :param predictor_learning_rate: Adam's rate for the LSTM
    :param predictor_epochs: how many steps the LSTM trains on for each step collected
    :param predictor_batch_size: about how many steps, in whole intervals, make one of its batches
    :param predictor_buffer_size: how many steps of the latest rewarded intervals it samples them from
    """

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        *args: Any,
        lstm_size: int = 64,
        use_states: bool = True,
        aux_coef: float = 0.5,
        predictor_learning_rate: float = 3e-3,
        predictor_epochs: int = 16,
        predictor_batch_size: int = 1024,
        predictor_buffer_size: int = 50_000,
        **kwargs: Any,
    ) -> None:
        self.lstm_size = lstm_size
        self.use_states = use_states
        self.aux_coef = aux_coef
        self.predictor_learning_rate = predictor_learning_rate
        self.predictor_epochs = predictor_epochs
        self.predictor_batch_size = predictor_batch_size
        self.predictor_buffer_size = predictor_buffer_size
        super().__init__(policy, env, *args, **kwargs)

    def _setup_model(self) -> None:
        for name in ("lstm_size", "predictor_epochs", "predictor_batch_size", "predictor_buffer_size"):
            setattr(self, name, check_integer(name, getattr(self, name), 1))
        for name in ("aux_coef", "predictor_learning_rate"):
            setattr(self, name, check_non_negative(name, getattr(self, name)))
        check_boolean("use_states", self.use_states)
        super()._setup_model()
        sizes = spaces.flatdim(self.observation_space), spaces.flatdim(self.action_space)
        self.predictor = ReturnPredictor(*sizes, self.lstm_size, self.use_states).to(self.device)
        self.predictor_optimizer = th.optim.Adam(self.predictor.parameters(), self.predictor_learning_rate)
        self._open_intervals: dict[int, _Interval] = {}
        self._interval_buffer: deque[tuple[th.Tensor, float]] = deque()

    def _compute_learned_rewards(self, rollout: Rollout) -> np.ndarray:
        spans = self._split_rollout(rollout)
        interval_rewards = np.where(rollout.is_interval_end, rollout.rewards, 0).astype(np.float64)
        self._store_intervals(
            [
                (interval.steps, interval_rewards[stop - 1, env])
                for interval, env, _, stop in spans
                if interval.is_complete and rollout.is_interval_end[stop - 1, env]
            ]
        )
        if self._interval_buffer:
            self._train_predictor()

        rewards = rollout.rewards - interval_rewards  # an immediate reward stays on its step
        predictions = self.predictor.predict([span.interval.steps for span in spans])
        for (interval, env, start, stop), predicted in zip(spans, predictions, strict=True):
            # A truncated interval's reward is 0, so its last steps cancel the credit given in advance.
            remaining_reward = (
                None
                if interval is self._open_intervals.get(env)
                else interval_rewards[stop - 1, env] - interval.credited
            )
            credits = redistribute_rewards(predicted.cpu().numpy(), stop - start, remaining_reward)
            rewards[start:stop, env] += credits
            interval.credited += credits.sum()
        return self._scale_rewards(rewards)

    def _split_rollout(self, rollout: Rollout) -> list[_Span]:
        """Split ``rollout`` where intervals end, and join each environment's first part to its open interval."""
        parts = [rollout.states, rollout.next_states - rollout.states, rollout.actions]
        steps = th.as_tensor(np.concatenate(parts, axis=-1), device=self.device)
        ends = rollout.is_interval_end | rollout.dones
        spans = []
        for env in range(self.n_envs):
            for segment in split_stream(ends[:, env], rollout.breaks[:, env]):
                start, stop = segment.start, segment.stop
                interval = self._open_intervals.pop(env, None)
                if rollout.breaks[start, env]:
                    interval = _Interval(steps[:0, env], is_complete=rollout.episode_starts[start, env])
                elif interval is None:
                    interval = _Interval(steps[:0, env], is_complete=True)
                interval.steps = th.cat([interval.steps, steps[start:stop, env]])
                spans.append(_Span(interval, env, start, stop))
            if not ends[-1, env]:
                self._open_intervals[env] = spans[-1].interval
        return spans

    def _store_intervals(self, examples: list[tuple[th.Tensor, float]]) -> None:
        """Store rewarded intervals, and drop the oldest beyond ``predictor_buffer_size`` steps."""
        if not examples:
            return
        intervals, interval_rewards = self._collate_examples(examples)
        self.predictor.step_moments.update(th.cat(intervals))
        self.predictor.reward_moments.update(interval_rewards[:, None])
        self._interval_buffer.extend(examples)
        size = sum(len(steps) for steps, _ in self._interval_buffer)
        while size > self.predictor_buffer_size and len(self._interval_buffer) > 1:
            size -= len(self._interval_buffer.popleft()[0])

    def _train_predictor(self) -> None:
        examples = list(self._interval_buffer)
        mean_length = sum(len(steps) for steps, _ in examples) / len(examples)
        n_intervals = math.ceil(self.predictor_batch_size / mean_length)
        n_updates = math.ceil(self.predictor_epochs * self.n_steps * self.n_envs / (n_intervals * mean_length))
        # Set here, since load() restores the saved rate after any override.
        self.predictor_optimizer.param_groups[0]["lr"] = self.predictor_learning_rate
        for _ in range(n_updates):
            batch = [examples[index] for index in np.random.randint(len(examples), size=n_intervals)]
            loss = self.predictor.compute_loss(*self._collate_examples(batch), self.aux_coef)
            self.predictor_optimizer.zero_grad()
            loss.backward()
            th.nn.utils.clip_grad_norm_(self.predictor.parameters(), 1.0)
            self.predictor_optimizer.step()
            self.logger.record_mean("train/predictor_loss", loss.item())
        self.logger.record("train/predictor_intervals", len(examples))

    def _collate_examples(self, examples: list[tuple[th.Tensor, float]]) -> tuple[tuple[th.Tensor, ...], th.Tensor]:
        intervals, interval_rewards = zip(*examples, strict=True)
        return intervals, th.tensor(interval_rewards, dtype=th.float32, device=self.device)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_open_intervals", "_interval_buffer"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        state_dicts, variables = super()._get_torch_save_params()
        return [*state_dicts, "predictor", "predictor_optimizer"], variables
