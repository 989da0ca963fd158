"""The environment ids that importing the package registers."""

from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from sb3_delayed.envs.wrappers import DelayedReward, IntervalPhase
from sb3_delayed.intervals import Aggregate, Interval

DENSE_IDS = ("Hopper-v5", "HalfCheetah-v5", "Walker2d-v5", "Ant-v5", "Reacher-v5", "Pendulum-v1")


def make_delayed(
    dense_id: str | EnvSpec,
    interval: Interval = 20,
    aggregate: str | Aggregate = "sum",
    overlap: int = 0,
    phase: bool = False,
    time_limit: int | None = None,
    **kwargs: Any,
) -> gym.Env:
    """
    Create a dense environment and wrap it in ``DelayedReward``.

    :param dense_id: the id or spec of the dense environment
    :param interval: as for ``DelayedReward``
    :param aggregate: as for ``DelayedReward``
    :param overlap: as for ``DelayedReward``
    :param phase: whether to also wrap it in ``IntervalPhase``
    :param time_limit: the maximum episode length, which overrides the dense environment's limit
    :param kwargs: passed to the dense environment
    """
    env = DelayedReward(gym.make(dense_id, time_limit, **kwargs), interval, aggregate, overlap)
    return IntervalPhase(env) if phase else env


def make_point_reach(interval: Interval = 20, phase: bool = False, **kwargs: Any) -> gym.Env:
    """
    Create ``PointReach-v0``, whose interval reward is the maximum per-step reward, with a time limit of 500 steps.

    :param interval: as for ``DelayedReward``
    :param phase: whether to also wrap it in ``IntervalPhase``
    :param kwargs: passed to ``make_delayed``
    """
    dense_spec = EnvSpec("DensePointReach-v0", "sb3_delayed.envs.point_reach:PointReach", max_episode_steps=500)
    return make_delayed(dense_spec, interval, "numpy.max", phase=phase, **kwargs)


def register_envs() -> None:
    """Register every id. Entry points are strings, so that they reach subprocesses and import MuJoCo only when made."""
    # The inner gym.make() adds TimeLimit and the checkers. TimeLimit must be inside DelayedReward.
    register = partial(gym.register, order_enforce=False, disable_env_checker=True)
    register("PointReach-v0", f"{__name__}:make_point_reach")
    for dense_id in DENSE_IDS:
        register(f"Delayed{dense_id}", f"{__name__}:make_delayed", kwargs={"dense_id": dense_id})
