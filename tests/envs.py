"""Small environments, and small models to train on them."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_delayed import DelayedReward


def make_small_model(cls, env, policy="MlpPolicy", **options):
    defaults = {"learning_starts": 30, "batch_size": 32, "buffer_size": 2000, "seed": 0, "device": "cpu"}
    policy_kwargs = {"net_arch": [16, 16], **options.pop("policy_kwargs", {})}
    return cls(policy, env, policy_kwargs=policy_kwargs, **{**defaults, **options})


def make_pendulum(interval=5, max_episode_steps=23, **options):
    return DelayedReward(gym.make("Pendulum-v1", max_episode_steps=max_episode_steps), interval, **options)


class ScriptedEnv(gym.Env):
    """Returns the given rewards, then terminates or truncates."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float32)
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, rewards, terminates=False, infos=None):
        self.rewards, self.terminates, self.infos = rewards, terminates, infos or {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        is_last_step = self.t == len(self.rewards)
        ends = is_last_step and self.terminates, is_last_step and not self.terminates
        return np.float32([self.t]), self.rewards[self.t - 1], *ends, dict(self.infos.get(self.t, {}))


class IndexedEnv(gym.Env):
    """Observes (name, episode, step) and returns, every ``interval`` steps, a reward that encodes all three."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, name=0, interval=5, horizon=17, discrete=False):
        if discrete:
            self.action_space = spaces.Discrete(2)
        self.name, self.interval, self.horizon, self.episode = name, interval, horizon, 0

    def get_observation(self):
        return np.float32([self.name, self.episode, self.t])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.episode + 1, 0
        return self.get_observation(), {}

    def step(self, action):
        self.t += 1
        reward = self.compute_reward(*self.get_observation()) if self.t % self.interval == 0 else 0.0
        return self.get_observation(), reward, False, self.t == self.horizon, {}

    @staticmethod
    def compute_reward(name, episode, t):
        return float(1000 * name + 20 * episode + t)


class SignMatchEnv(gym.Env):
    """Observes a random sign; the step's reward is the action times that sign. The best return is ``horizon``."""

    action_space = spaces.Box(-1, 1, (1,), np.float32)
    SPACES = {  # noqa: RUF012
        "vector": spaces.Box(-1, 1, (1,), np.float32),
        "matrix": spaces.Box(-1, 1, (2, 2), np.float64),
        "discrete": spaces.Discrete(2),
        "multi-discrete": spaces.MultiDiscrete([2, 3]),
        "multi-binary": spaces.MultiBinary(3),
        "image": spaces.Box(0, 255, (36, 36, 1), np.uint8),
    }
    SPACES["dict"] = spaces.Dict({"a": SPACES["vector"], "b": SPACES["discrete"], "c": SPACES["image"]})

    def __init__(self, kind="vector", horizon=20, scale=1.0, discrete=False):
        if discrete:
            self.action_space = spaces.Discrete(2)
        self.observation_space, self.horizon, self.scale = self.SPACES[kind], horizon, scale

    def make_observation(self, space):
        if isinstance(space, spaces.Dict):
            return {key: self.make_observation(part) for key, part in space.items()}
        if isinstance(space, spaces.Box):
            return (space.high if self.sign > 0 else space.low).copy()
        return np.full(space.shape, self.sign > 0, space.dtype)[()]

    def sample_observation(self):
        self.sign = self.np_random.choice([-1, 1])
        return self.make_observation(self.observation_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.sample_observation(), {}

    def step(self, action):
        self.t += 1
        reward = float(self.scale * self.sign * get_action_value(action))
        return self.sample_observation(), reward, self.t == self.horizon, False, {}


def get_action_value(action):
    """Return a continuous action unchanged, and map the discrete actions to -1 and 1."""
    return action[0] if np.ndim(action) else 2 * int(action) - 1


def get_policy_name(kind):
    return {"dict": "MultiInputPolicy", "image": "CnnPolicy"}.get(kind, "MlpPolicy")


def compute_match_score(model, kind="vector"):
    """Return the policy's mean step reward on ``SignMatchEnv``, from -1 to 1."""
    env, total = SignMatchEnv(kind), 0.0
    for env.sign in (-1, 1):
        obs, normalizer = env.make_observation(env.observation_space), model.get_vec_normalize_env()
        action, _ = model.predict(normalizer.normalize_obs(obs) if normalizer else obs, deterministic=True)
        total += env.sign * get_action_value(action)
    return total / 2
