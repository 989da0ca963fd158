"""Interval rewards under ``VecNormalize``."""

import math
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize


def normalize_without_clipping(rewards: np.ndarray, env: VecNormalize | None) -> np.ndarray:
    """Apply ``env.normalize_reward`` without ``clip_reward``, which is sized for one step and not for an interval."""
    if env is None:
        return rewards
    clip_reward, env.clip_reward = env.clip_reward, math.inf
    try:
        return env.normalize_reward(rewards)
    finally:
        env.clip_reward = clip_reward


def get_reward_scale(env: VecNormalize | None) -> float:
    """Return what ``env`` divides rewards by."""
    return float(np.sqrt(env.ret_rms.var + env.epsilon)) if env is not None and env.norm_reward else 1.0


def include_reward(normalizer: VecNormalize | None, value: float, env_index: int) -> None:
    """Count a reward from outside the environment in the returns from which ``normalizer`` takes its scale."""
    if normalizer is not None and normalizer.training:
        normalizer.returns[env_index] += value


def include_steps(normalizer: VecNormalize | None, observations: Any, rewards: np.ndarray, dones: np.ndarray) -> None:
    """Update the statistics of ``normalizer`` with consecutive logged steps, as if it had seen them."""
    if normalizer is None or not normalizer.training:
        return
    if normalizer.norm_obs:
        moments: Any = normalizer.obs_rms
        for key, part in moments.items() if isinstance(moments, dict) else [(..., moments)]:
            part.update(observations[key].reshape(-1, *part.mean.shape).astype(np.float64))
    returns = rewards.astype(np.float64)
    for step in np.flatnonzero(~dones[:-1]).tolist():
        returns[step + 1] += normalizer.gamma * returns[step]
    normalizer.ret_rms.update(returns)
