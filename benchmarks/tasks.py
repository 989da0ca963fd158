"""Small environments and reward wrappers for the benchmarks."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

StepResult = tuple[np.ndarray, float, bool, bool, dict[str, Any]]
ResetResult = tuple[np.ndarray, dict[str, Any]]
#: Maps a batch of observations to a batch of actions.
Policy = Callable[[np.ndarray], np.ndarray]


class NavigationEnv(gym.Env):
    """
    A point in [-1, 1]² with a sparse Markov reward. Subclasses define the terminal regions.

    :param discrete: use the four ``DIRECTIONS`` as actions, instead of a continuous velocity
    :param step_cost: subtracted from the reward of every step
    """

    DIRECTIONS = np.array([[1, 0], [0, 1], [-1, 0], [0, -1]])
    SPEED = 0.2
    MAX_EPISODE_STEPS = 50
    start_range = 1.0

    def __init__(self, discrete: bool = False, step_cost: float = 0.0) -> None:
        self.observation_space = spaces.Box(-1, 1, (2,), np.float32)
        self.action_space = spaces.Discrete(4) if discrete else spaces.Box(-1, 1, (2,), np.float32)
        self.step_cost = step_cost
        self.position = np.zeros(2)
        self.step_count = 0

    def get_terminal_reward(self) -> float | None:
        """Return the reward of the terminal region that contains ``position``, or None outside of them all."""
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        super().reset(seed=seed)
        self.step_count = 0
        while True:
            self.position = self.np_random.uniform(-self.start_range, self.start_range, 2)
            if self.get_terminal_reward() is None:
                return self.position.astype(np.float32), {}

    def step(self, action: Any) -> StepResult:
        velocity = self.DIRECTIONS[action] if isinstance(self.action_space, spaces.Discrete) else action
        self.position = (self.position + self.SPEED * velocity).clip(-1, 1)
        self.step_count += 1
        terminal_reward = self.get_terminal_reward()
        terminated = terminal_reward is not None
        truncated = not terminated and self.step_count >= self.MAX_EPISODE_STEPS
        return self.position.astype(np.float32), (terminal_reward or 0.0) - self.step_cost, terminated, truncated, {}


class GoalEnv(NavigationEnv):
    """The disk of radius 0.3 at (0.6, 0.6) terminates the episode with reward 1."""

    def get_terminal_reward(self) -> float | None:
        return 1.0 if np.hypot(*(self.position - 0.6)) < 0.3 else None


class GoalPitEnv(GoalEnv):
    """
    Adds a second terminal disk, of radius 0.3 at (-0.5, -0.5).

    :param pit_reward: the reward of that disk
    :param goal_range: the bounds of the goal's reward, which is log-uniform
    """

    def __init__(
        self, discrete: bool = False, pit_reward: float = -10.0, goal_range: tuple[float, float] = (1.0, 1.0)
    ) -> None:
        super().__init__(discrete)
        self.pit_reward = pit_reward
        self.goal_range = goal_range

    def get_terminal_reward(self) -> float | None:
        if super().get_terminal_reward() is not None:
            return float(np.exp(self.np_random.uniform(*np.log(self.goal_range))))
        return self.pit_reward if np.hypot(*(self.position + 0.5)) < 0.3 else None


class CornersEnv(NavigationEnv):
    """The corners beyond ±0.5 are terminal, with reward 1 if x·y > 0 and -3 otherwise: not linear in the state."""

    start_range = 0.3

    def get_terminal_reward(self) -> float | None:
        if np.abs(self.position).min() <= 0.5:
            return None
        return 1.0 if self.position.prod() > 0 else -3.0


class ContextualEnv(gym.Env):
    """Observations are independent and uniform, so an action affects only the reward of its own step."""

    #: inclusive bounds of the episode length
    length_range: tuple[int, int]
    #: whether an episode ends by termination, rather than by truncation
    terminates = True
    observation_space: spaces.Box

    def compute_rewards(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Return the step rewards, for one observation and action or for a batch."""
        raise NotImplementedError

    def evaluate_policy(self, policy: Policy) -> float:
        """Return the mean step reward of ``policy`` on a fixed sample of 2000 observations."""
        space = self.observation_space
        observations = np.random.default_rng(0).uniform(space.low, space.high, (2000, *space.shape))
        return float(self.compute_rewards(observations, policy(observations.astype(np.float32))).mean())

    def _sample_observation(self) -> np.ndarray:
        space = self.observation_space
        self.observation = self.np_random.uniform(space.low, space.high).astype(np.float32)
        return self.observation

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        super().reset(seed=seed)
        self.remaining_steps = int(self.np_random.integers(*self.length_range, endpoint=True))
        return self._sample_observation(), {}

    def step(self, action: Any) -> StepResult:
        reward = float(self.compute_rewards(self.observation, action))
        self.remaining_steps -= 1
        done = self.remaining_steps == 0
        return self._sample_observation(), reward, done and self.terminates, done and not self.terminates, {}


class SignEnv(ContextualEnv):
    """The step reward is 1 if the action equals ``observation[0] > 0`` and 0 otherwise, so its mean is an accuracy."""

    length_range = (5, 40)

    def __init__(self) -> None:
        self.observation_space = spaces.Box(-1, 1, (3,), np.float32)
        self.action_space = spaces.Discrete(2)

    def compute_rewards(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return np.equal(actions, observations[..., 0] > 0).astype(float)


class BanditEnv(ContextualEnv):
    """A five-armed contextual bandit. The reward is 1 for the arm with the largest feature, and 0 for the others."""

    length_range = (1, 1)

    def __init__(self) -> None:
        self.observation_space = spaces.Box(-1, 1, (5,), np.float32)
        self.action_space = spaces.Discrete(5)

    def compute_rewards(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return np.equal(actions, observations.argmax(axis=-1)).astype(float)


class AlignmentEnv(ContextualEnv):
    """The step reward is the dot product of the action and the first two features. The optimal mean is 0.8."""

    length_range = (20, 60)

    def __init__(self) -> None:
        self.observation_space = spaces.Box(-0.8, 0.8, (4,), np.float32)
        self.action_space = spaces.Box(-1, 1, (2,), np.float32)

    def compute_rewards(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return (observations[..., :2] * actions).sum(axis=-1)


class TrackingEnv(AlignmentEnv):
    """The step reward is minus the L1 distance from the action to (0.8 sin 3x₀, 1.4 x₁x₂), which has no linear part."""

    length_range = (100, 100)
    terminates = False

    def compute_rewards(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        x0, x1, x2, _ = observations.T
        return -np.abs(actions - np.stack([0.8 * np.sin(3 * x0), 1.4 * x1 * x2], axis=-1)).sum(axis=-1)


class BumpEnv(TrackingEnv):
    """The step reward is a Gaussian bump in (x₀, x₁), scaled by 1 + a₀/2."""

    def compute_rewards(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        x0, x1, *_ = observations.T
        return np.exp(-((x0 - 0.3) ** 2 + (x1 + 0.2) ** 2) / 0.15) * (1 + actions[..., 0] / 2)


class GateEnv(TrackingEnv):
    """The step reward is a₀ times the sign of x₀x₁, which no feature of degree two or less correlates with."""

    def compute_rewards(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return np.sign(observations[..., 0] * observations[..., 1]) * actions[..., 0]


class ImageEnv(gym.Env):
    """Random frames of Atari's size, in episodes of 1000 steps. The reward is the action times a pixel's brightness."""

    observation_space = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = spaces.Discrete(4)

    def _sample_frame(self) -> np.ndarray:
        self.frame = self.np_random.integers(256, size=(4, 84, 84), dtype=np.uint8)
        return self.frame

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        super().reset(seed=seed)
        self.step_count = 0
        return self._sample_frame(), {}

    def step(self, action: Any) -> StepResult:
        reward = int(action) * (self.frame[0, 0, 0] / 255)
        self.step_count += 1
        return self._sample_frame(), reward, False, self.step_count == 1000, {}


def compute_rating(rewards: np.ndarray) -> float:
    """Map the mean of step rewards in [0, 1] to a rating from 1 to 5."""
    return 1 + 4 * float(rewards.mean())


def compute_majority_outcome(rewards: np.ndarray) -> float:
    """Return 1 if the mean step reward exceeds 0.5, and -1 otherwise."""
    return 1.0 if rewards.mean() > 0.5 else -1.0


def compute_noisy_outcome(rewards: np.ndarray, rng: np.random.Generator) -> float:
    """Return the sign of the sum of the step rewards, after adding N(-0.1, 1) noise to each."""
    return float(np.sign(rng.normal(rewards - 0.1).sum()))


class OutlierReward(gym.Wrapper):
    """Add 1e6 to the reward of one step: number ``outlier_step``, counted from 1 across episodes."""

    def __init__(self, env: gym.Env, outlier_step: int = 1000) -> None:
        super().__init__(env)
        self.steps_until_outlier = outlier_step

    def step(self, action: Any) -> StepResult:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.steps_until_outlier -= 1
        return observation, float(reward) + 1e6 * (self.steps_until_outlier == 0), terminated, truncated, info


def compute_heavy_tailed_sum(rewards: np.ndarray, rng: np.random.Generator) -> float:
    """Return the sum plus Student's t noise with 1.5 degrees of freedom, which has mean 0 and infinite variance."""
    return float(rewards.sum() + rng.standard_t(1.5))
