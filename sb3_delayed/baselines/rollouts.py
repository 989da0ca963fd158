"""A record of on-policy steps, with what SB3's rollout buffer drops: next states, raw rewards and interval ends."""

from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs

from sb3_delayed.data.batches import map_observations
from sb3_delayed.data.boundaries import BoundaryRule
from sb3_delayed.data.episode import stack_observations
from sb3_delayed.data.monitoring import ResetDetector, RolloutObserver, insert_final_observations
from sb3_delayed.networks.encoder import flatten_values
from sb3_delayed.validation import check_reward


class Rollout(NamedTuple):
    """Consecutive steps. Every field is ``(time, envs)``; the first three are ``(time, envs, features)``."""

    states: np.ndarray
    actions: np.ndarray
    next_states: np.ndarray  # the terminal observation where an episode ends
    rewards: np.ndarray  # in the environment's units
    normalized_rewards: np.ndarray  # as PPO received them, after any VecNormalize
    is_interval_end: np.ndarray  # the step's reward is its interval's reward
    terminated: np.ndarray
    dones: np.ndarray
    episode_starts: np.ndarray
    breaks: np.ndarray  # the step does not follow the one recorded before it

    def get_last(self, n_steps: int) -> Rollout:
        """Return the latest ``n_steps`` steps."""
        return Rollout(*(field[-n_steps:] for field in self))


def encode_steps(space: spaces.Space, steps: list[Any]) -> np.ndarray:
    """Encode one batch of ``space`` for each step as flat vectors, ``(time, envs, features)``."""
    stacked = stack_observations(steps)
    vectors = flatten_values(map_observations(lambda array: th.as_tensor(array).flatten(0, 1), stacked), space)
    return vectors.reshape(len(steps), -1, vectors.shape[1]).numpy()


class RolloutRecorder:
    """
    Keeps every step of PPO's rollouts until ``pop_rollout()``. Call ``resume()`` before the first step.

    :param env: the training environment
    """

    def __init__(self, env: VecEnv) -> None:
        self.detector, self._normalizer = ResetDetector(env), unwrap_vec_normalize(env)
        self._rules = [BoundaryRule() for _ in range(env.num_envs)]
        self._steps: list[tuple[Any, ...]] = []

    def resume(self, obs: VecEnvObs, episode_starts: np.ndarray) -> None:
        """Record from ``obs`` on, which does not follow the steps so far."""
        self._obs, self._episode_starts, self._is_break = obs, episode_starts.copy(), True
        self.detector.record_state()

    def observe(self, callback: BaseCallback) -> Any:
        """Return the callback to pass to SB3's ``collect_rollouts``."""
        return RolloutObserver(callback, self.detector, self._record_step, self._handle_reset)

    def pop_rollout(self) -> Rollout:
        """Return the steps since the last call, including those of a rollout that a callback stopped."""
        states, actions, next_states, *rest = map(list, zip(*self._steps, strict=True))
        self._steps, env = [], self.detector.env
        return Rollout(
            encode_steps(env.observation_space, states),
            encode_steps(env.action_space, actions),
            encode_steps(env.observation_space, next_states),
            *map(np.array, rest),
        )

    def _handle_reset(self, has_unstored_step: bool) -> None:
        self.resume(self._obs, np.zeros(len(self._rules), bool))

    def _record_step(self, variables: dict[str, Any]) -> None:
        obs, normalized, dones, infos = (variables[name] for name in ("new_obs", "rewards", "dones", "infos"))
        rewards = self._normalizer.get_original_reward() if self._normalizer else normalized.copy()
        terminated, is_interval_end = [], []
        for rule, reward, done, info in zip(self._rules, rewards.tolist(), dones, infos, strict=True):
            terminated.append(bool(done) and not info.get("TimeLimit.truncated", False))
            is_interval_end.append(rule(check_reward(reward), terminated[-1], info))
        transition = (self._obs, variables["clipped_actions"].copy(), insert_final_observations(obs, dones, infos))
        outcome = (rewards, normalized.copy(), is_interval_end, terminated, dones.copy())
        self._steps.append((*transition, *outcome, self._episode_starts, [self._is_break] * len(dones)))
        self._obs, self._episode_starts, self._is_break = obs, dones.copy(), False
