"""Wrappers that delay a reward, mark interval boundaries, and add the interval phase to the observation."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs

from sb3_delayed.data.boundaries import BoundaryRule
from sb3_delayed.intervals import (
    INTERVAL_END,
    REWARD_TAG,
    TAGGED_REWARDS,
    Aggregate,
    Interval,
    IntervalLengths,
    IssuedRewards,
    get_aggregate,
)
from sb3_delayed.validation import check_integer, check_reward

StepResult = tuple[Any, float, bool, bool, dict[str, Any]]
ResetResult = tuple[Any, dict[str, Any]]


class DelayedReward(gym.Wrapper, RecordConstructorArgs):
    """
    Delay a dense reward: return the aggregate at the last step of each interval, and 0 at all other steps.

    The last step of an episode returns all pending rewards, so any ``TimeLimit`` must be inside this wrapper. Sets
    ``info["interval_end"]``, and ``info["dense_reward"]`` for analysis.

    :param env: an environment with a reward at every step
    :param interval: a length, an inclusive ``(low, high)`` pair, a function of a NumPy generator that returns a length,
        or None for the whole episode
    :param aggregate: ``"sum"``, ``"max"``, ``"square"``, a function of the array of step rewards, or its import
        path, such as ``"numpy.max"``, which keeps the environment's spec JSON-serializable
    :param overlap: shift the window of aggregated rewards back by this many steps, at both ends of the interval
    """

    def __init__(
        self, env: gym.Env, interval: Interval = 20, aggregate: str | Aggregate = "sum", overlap: int = 0
    ) -> None:
        RecordConstructorArgs.__init__(self, interval=interval, aggregate=aggregate, overlap=overlap)
        gym.Wrapper.__init__(self, env)
        self._lengths = IntervalLengths(interval)
        self._aggregate = get_aggregate(aggregate)
        self._overlap = check_integer("overlap", overlap, 0)
        self._rng: np.random.Generator | None = None
        self._pending_rewards: list[float] = []
        self._remaining_steps = 0.0
        max_episode_steps = env.spec.max_episode_steps if env.spec and not callable(interval) else None
        self.longest_interval = min(filter(None, (self._lengths.max_length, max_episode_steps)), default=None)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        result = self.env.reset(seed=seed, options=options)
        if seed is not None or self._rng is None:
            # A separate generator, so that sampling lengths does not advance the environment's np_random.
            self._rng = np.random.default_rng(seed).spawn(1)[0]
        self._pending_rewards = []
        self._remaining_steps = self._lengths.sample_length(self._rng)
        return result

    def step(self, action: Any) -> StepResult:
        obs, reward, terminated, truncated, info = self.env.step(action)
        dense_reward = check_reward(float(reward))
        self._pending_rewards.append(dense_reward)
        self._remaining_steps -= 1
        done = terminated or truncated
        is_interval_end = bool(done or self._remaining_steps == 0)
        interval_reward = 0.0
        if is_interval_end:
            assert self._rng is not None, "Call reset() before step()."
            n_rewards = len(self._pending_rewards) - (0 if done else self._overlap)
            if n_rewards > 0:
                interval_reward = check_reward(float(self._aggregate(np.array(self._pending_rewards[:n_rewards]))))
                del self._pending_rewards[:n_rewards]
            self._remaining_steps = self._lengths.sample_length(self._rng)
        return (
            obs,
            interval_reward,
            terminated,
            truncated,
            {**info, INTERVAL_END: is_interval_end, "dense_reward": dense_reward},
        )


class LateReward(gym.Wrapper, RecordConstructorArgs):
    """
    Deliver each step's reward some steps later, perhaps in a later episode, with the tag of the step that earned it.

    Sets ``info["reward_tag"]`` and ``info["tagged_rewards"]``, and ``info["dense_reward"]`` for analysis. A reset with
    a seed discards the rewards that are still due.

    :param env: the environment
    :param delay: a number of steps, an inclusive ``(low, high)`` pair, or a function of a NumPy generator; at least 1
    """

    def __init__(self, env: gym.Env, delay: Interval = (1, 30)) -> None:
        RecordConstructorArgs.__init__(self, delay=delay)
        gym.Wrapper.__init__(self, env)
        if delay is None:
            raise ValueError("delay must be a number of steps, a (low, high) pair or a function, got None.")
        self._delays = IntervalLengths(delay, "delay")
        self._restart(None)

    def _restart(self, seed: int | None) -> None:
        self._rng, self._step_count = np.random.default_rng(seed).spawn(1)[0], 0
        self._due_rewards: dict[float, IssuedRewards] = defaultdict(IssuedRewards)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        if seed is not None:
            self._restart(seed)
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> StepResult:
        obs, reward, terminated, truncated, info = self.env.step(action)
        tag, dense_reward = self._step_count, check_reward(float(reward))
        self._step_count += 1
        self._due_rewards[tag + self._delays.sample_length(self._rng)][tag] = dense_reward
        amounts = self._due_rewards.pop(tag, IssuedRewards())
        info = {**info, REWARD_TAG: tag, TAGGED_REWARDS: amounts, "dense_reward": dense_reward}
        return obs, float(sum(amounts.values())), terminated, truncated, info


class MarkIntervals(gym.Wrapper, RecordConstructorArgs):
    """
    Set ``info["interval_end"]`` on an environment whose reward is already delayed.

    The inner environment's flag is used only on a truncated step, where it means that the reward of the last, partial
    interval was returned.

    :param env: the environment; its rewards pass through unchanged
    :param every: end an interval every this many steps, counted from each reset
    :param when: or end one wherever ``when(obs, reward, info)`` holds
    """

    def __init__(
        self, env: gym.Env, every: int | None = None, when: Callable[[Any, float, dict[str, Any]], bool] | None = None
    ) -> None:
        RecordConstructorArgs.__init__(self, every=every, when=when, _disable_deepcopy=True)
        gym.Wrapper.__init__(self, env)
        if (every is None) == (when is None):
            raise ValueError(f"MarkIntervals got every={every!r} and when={when!r}: pass exactly one of them.")
        if when is not None and not callable(when):
            raise ValueError(f"when must be a function of (obs, reward, info), got {when!r}.")
        self.longest_interval = None if every is None else check_integer("every", every, 1)
        self._when = when
        self._interval_steps = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        self._interval_steps = 0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> StepResult:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._interval_steps += 1
        is_interval_end = (
            self._interval_steps == self.longest_interval
            if self._when is None
            else self._when(obs, float(reward), info)
        )
        is_interval_end = is_interval_end or (truncated and bool(info.get(INTERVAL_END)))
        if is_interval_end:
            self._interval_steps = 0
        return obs, float(reward), terminated, truncated, {**info, INTERVAL_END: bool(is_interval_end or terminated)}


class IntervalPhase(gym.Wrapper, RecordConstructorArgs):
    """
    Add the phase within the current interval to the observation (the paper's policy class Π_s).

    The phase is the number of steps taken in the interval divided by ``max_length``, clipped to 1. It is appended to a
    vector observation, and added to a Dict observation under the key ``"interval_phase"``.

    :param env: an environment with a delayed reward
    :param max_length: the length at which the phase reaches 1; by default the longest interval of the ``DelayedReward``
        or ``MarkIntervals`` wrapper inside
    """

    KEY = "interval_phase"

    def __init__(self, env: gym.Env, max_length: int | None = None) -> None:
        RecordConstructorArgs.__init__(self, max_length=max_length)
        gym.Wrapper.__init__(self, env)
        if max_length is None and env.has_wrapper_attr("longest_interval"):
            max_length = env.get_wrapper_attr("longest_interval")
        if max_length is None:
            raise ValueError(
                f"The maximum interval length of {env} is unknown: use IntervalPhase(env, max_length=...)."
            )
        self._max_length = check_integer("max_length", max_length, 1)
        self._boundary_rule = BoundaryRule()
        self._interval_steps = 0

        space = env.observation_space
        if isinstance(space, spaces.Dict):
            self.observation_space = spaces.Dict({**space.spaces, self.KEY: spaces.Box(0, 1, (1,), np.float32)})
        elif isinstance(space, spaces.Box) and len(space.shape) == 1:
            dtype = np.promote_types(space.dtype, np.float32).type
            low, high = np.r_[space.low, 0].astype(dtype), np.r_[space.high, 1].astype(dtype)
            self.observation_space = spaces.Box(low, high, dtype=dtype)
        else:
            raise ValueError(
                f"IntervalPhase does not support the observation space {space}: "
                "flatten it with gymnasium.wrappers.FlattenObservation, or put it in a Dict."
            )

    def _append_phase(self, obs: Any) -> Any:
        phase = [min(self._interval_steps / self._max_length, 1.0)]
        if isinstance(obs, dict):
            return {**obs, self.KEY: np.array(phase, np.float32)}
        return np.concatenate([obs, phase], dtype=self.observation_space.dtype)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        obs, info = self.env.reset(seed=seed, options=options)
        self._interval_steps = 0
        return self._append_phase(obs), info

    def step(self, action: Any) -> StepResult:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._interval_steps = 0 if self._boundary_rule(float(reward), terminated, info) else self._interval_steps + 1
        return self._append_phase(obs), float(reward), terminated, truncated, info
