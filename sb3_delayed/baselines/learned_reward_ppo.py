"""The base of RUDDER and LIRPG: PPO whose rollouts are given a learned reward before each update."""

from abc import abstractmethod
from typing import Self

import numpy as np
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_delayed.algorithms.rollouts import add_to_rewards
from sb3_delayed.algorithms.serialization import VersionedAlgorithm
from sb3_delayed.baselines.rollouts import Rollout, RolloutRecorder
from sb3_delayed.data.normalization import normalize_without_clipping


class LearnedRewardPPO(VersionedAlgorithm, PPO):
    """PPO that trains on the result of ``_compute_learned_rewards()`` in place of the environment's rewards."""

    @abstractmethod
    def _compute_learned_rewards(self, rollout: Rollout) -> np.ndarray:
        """Return a reward for every step of ``rollout``, ``(time, envs)``, on the scale that PPO is to see."""

    def _setup_model(self) -> None:
        space = self.observation_space
        if any(map(is_image_space, space.values() if isinstance(space, spaces.Dict) else [space])):
            raise ValueError(
                f"{type(self).__name__} learns its reward from flat vectors and cannot use the images in {space}: "
                "wrap the environment so that it returns features instead."
            )
        super()._setup_model()
        self._recorder: RolloutRecorder | None = None
        self._env_was_reset = False

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train as ``PPO.learn`` does; ``tb_log_name`` defaults to the name of the class."""
        self._env_was_reset = reset_num_timesteps or self._last_obs is None
        name = tb_log_name or type(self).__name__
        return super().learn(total_timesteps, callback, log_interval, name, reset_num_timesteps, progress_bar)

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """Collect as PPO does, then substitute the learned rewards and estimate the advantages from those."""
        recorder = self._get_recorder(env)
        if not super().collect_rollouts(env, recorder.observe(callback), rollout_buffer, n_rollout_steps):
            return False
        rollout = recorder.pop_rollout()
        learned_rewards = self._compute_learned_rewards(rollout)
        add_to_rewards(
            rollout_buffer, (learned_rewards[-n_rollout_steps:] - rollout.normalized_rewards[-n_rollout_steps:])
        )
        return True

    def _get_recorder(self, env: VecEnv) -> RolloutRecorder:
        """Return the recorder of ``env``, after recording any break since its last step."""
        if self._recorder is None or self._recorder.detector.env is not env:
            self._recorder = RolloutRecorder(env)
        elif not self._env_was_reset:
            return self._recorder
        assert self._last_obs is not None and self._last_episode_starts is not None
        self._recorder.resume(self._last_obs, self._last_episode_starts)
        self._env_was_reset = False
        return self._recorder

    def _scale_rewards(self, rewards: np.ndarray) -> np.ndarray:
        """Return ``rewards`` on the scale of any ``VecNormalize``, without its clipping."""
        return normalize_without_clipping(rewards, self._vec_normalize_env)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_recorder", "_env_was_reset"]
