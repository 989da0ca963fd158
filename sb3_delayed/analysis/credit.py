"""What H credits each step with: along an episode, and over Point Reach's square (Figure 4)."""

from copy import deepcopy
from typing import Any, NamedTuple

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from sb3_delayed.algorithms.off_policy import OffPolicyRedistributionMixin
from sb3_delayed.data.boundaries import find_interval_ends, split_stream
from sb3_delayed.envs import point_reach
from sb3_delayed.intervals import INTERVAL_END
from sb3_delayed.redistribution.fitting import FitReport


class CreditTrace(NamedTuple):
    """One episode, step by step."""

    credits: np.ndarray
    rewards: np.ndarray  # as the agent received them
    dense_rewards: np.ndarray | None  # info["dense_reward"], where the environment gives it
    interval_ends: np.ndarray


def _predict_action(model: OffPolicyRedistributionMixin, obs: Any, deterministic: bool) -> np.ndarray:
    normalizer = model.get_vec_normalize_env()
    return model.predict(obs if normalizer is None else normalizer.normalize_obs(obs), deterministic=deterministic)[0]


def trace_credit(
    model: OffPolicyRedistributionMixin,
    env: gym.Env,
    seed: int | None = None,
    deterministic: bool = True,
    max_steps: int = 10_000,
) -> CreditTrace:
    """
    Run one episode, and return the model's credit for each step.

    :param model: an HC model
    :param env: a single environment, with the wrappers that the model trained with, but no ``VecNormalize``
    :param seed: for the reset
    :param deterministic: whether to take the policy's most likely actions
    :param max_steps: where to stop if the episode has not ended
    """
    observations, steps = [deepcopy(env.reset(seed=seed)[0])], []
    actions: list[np.ndarray] = []
    terminated = truncated = False
    while not (terminated or truncated) and len(actions) < max_steps:
        actions.append(_predict_action(model, observations[-1], deterministic))
        obs, reward, terminated, truncated, info = env.step(actions[-1])
        observations.append(deepcopy(obs))
        steps.append(
            (float(reward), terminated, bool(info.get(INTERVAL_END)), INTERVAL_END in info, info.get("dense_reward"))
        )
    rewards, terminations, marks, has_marks, dense_rewards = zip(*steps, strict=True)
    ends = find_interval_ends(rewards, terminations, marks, any(has_marks))
    credits = [model.credit(observations[part.start : part.stop + 1], actions[part]) for part in split_stream(ends)]
    return CreditTrace(
        np.concatenate(credits), np.array(rewards), None if None in dense_rewards else np.array(dense_rewards), ends
    )


def plot_credit(trace: CreditTrace | FitReport | np.ndarray, ax: Axes | None = None) -> Axes:
    """
    Plot an episode's credits; for a trace, also any true step reward and a line at each interval's end.

    :param trace: the result of ``trace_credit``, of ``redistribute_rewards``, or of ``fit`` for its first episode
    """
    if not isinstance(trace, CreditTrace):
        credits = np.asarray(trace.example_rewards if isinstance(trace, FitReport) else trace)
        trace = CreditTrace(credits, credits, None, np.zeros(len(credits), bool))
    ax = ax or plt.subplots(figsize=(8, 3), layout="constrained")[1]
    ax.vlines(np.flatnonzero(trace.interval_ends) + 0.5, 0, 1, "0.88", lw=0.8, transform=ax.get_xaxis_transform())
    if trace.dense_rewards is not None:
        ax.plot(trace.dense_rewards, color="0.35", label="true step reward")
    ax.plot(trace.credits, color="C1", label="credit")
    ax.set(xlabel="step", ylabel="reward")
    ax.legend()
    return ax


def point_reach_credit(model: OffPolicyRedistributionMixin, cells: int = 10) -> np.ndarray:
    """Return b(s, a) at the center of each cell, indexed [y, x], for an action sampled from the policy at phase 0."""
    if model.observation_space.shape not in ((2,), (3,)) or model.action_space.shape != (2,):
        raise ValueError(f"The model observes {model.observation_space}: pass one that was trained on PointReach-v0.")
    centers = (np.arange(cells) + 0.5) * point_reach.SIZE / cells
    credits = np.zeros((cells, cells))
    for row, column in np.ndindex(cells, cells):
        obs = np.zeros(model.observation_space.shape, np.float32)
        obs[:2] = point_reach.observe(centers[[column, row]])
        credits[row, column] = model.credit([obs, obs], [_predict_action(model, obs, deterministic=False)])[0]
    return credits


def plot_point_reach(credits: np.ndarray, ax: Axes | None = None) -> Axes:
    """Plot the result of ``point_reach_credit`` as a heat map, with the target outlined."""
    ax = ax or plt.subplots(figsize=(4.6, 3.8), layout="constrained")[1]
    image = ax.imshow(credits, origin="lower", extent=(0, point_reach.SIZE, 0, point_reach.SIZE))
    (left, bottom), (right, top) = point_reach.TARGET_LOW.tolist(), point_reach.TARGET_HIGH.tolist()
    ax.add_patch(Rectangle((left, bottom), right - left, top - bottom, fill=False, edgecolor="red", lw=2))
    ax.figure.colorbar(image, ax=ax, label="b(s, a)")
    ax.set(xlabel="x", ylabel="y")
    return ax
