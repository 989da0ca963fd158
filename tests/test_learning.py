"""Each algorithm learns a delayed task on which its base algorithm, given the same steps, does not."""

from functools import cache, partial

import gymnasium as gym
import numpy as np
import pytest
from sb3_contrib import TQC, CrossQ
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_delayed import HCDQN, HCSAC, HCTD3, HCTQC, DelayedReward, HCCrossQ
from sb3_delayed.baselines import IRCR, RRD, TrajectorySAC, TrajectoryTD3
from tests.envs import SignMatchEnv, compute_match_score, make_small_model


class MisleadingEnv(SignMatchEnv):
    """Every ``period``-th step rewards the wrong action. It is the only step that a Markov critic sees rewarded."""

    def __init__(self, period, weight, **options):
        super().__init__(**options)
        self.period, self.weight = period, weight

    def step(self, action):
        self.scale = -self.weight if self.t % self.period == self.period - 1 else 1
        return super().step(action)


def train_and_score(cls, interval=20, weight=3, **options):
    """Return the mean step reward on ``SignMatchEnv``, from -1 to 1, after 4000 random steps and 1000 more."""
    discrete, period = issubclass(cls, DQN), interval or 100
    env = make_vec_env(
        lambda: DelayedReward(MisleadingEnv(period, weight, horizon=100, discrete=discrete), interval), 2
    )
    options = {"learning_rate": 3e-3, "gamma": 0.9, "batch_size": 64, "train_freq": 1, "buffer_size": 10_000} | options
    options |= {"target_update_interval": 50} if discrete else {}
    options |= {} if discrete or issubclass(cls, TD3) else {"ent_coef": 0.02}
    options |= {"policy_delay": 1} if issubclass(cls, CrossQ) else {}
    return compute_match_score(make_small_model(cls, env, learning_starts=4000, **options).learn(5000))


score_control = cache(train_and_score)


@pytest.mark.parametrize(
    ("cls", "base_class"), [(HCSAC, SAC), (HCTD3, TD3), (HCTQC, TQC), (HCCrossQ, CrossQ), (HCDQN, DQN)]
)
def test_the_default_objective(cls, base_class):
    assert train_and_score(cls) > 0.5 > score_control(base_class)


@pytest.mark.parametrize("history", ["singleton", "pairwise"])
def test_equation_8(history):
    assert train_and_score(HCSAC, objective="paper", history=history) > 0.5 > score_control(SAC)


def test_equation_8_with_the_gru():
    # A GRU can count steps and defer the whole reward to the last one, so that step is neutral here, not misleading.
    assert train_and_score(HCSAC, 5, 0, objective="paper", history="gru") > 0.5 > score_control(SAC, 5, 0)


def test_whole_episodes():
    assert train_and_score(HCSAC, interval=None) > 0.5 > score_control(SAC, interval=None)


@pytest.mark.parametrize(
    ("cls", "interval", "options"),
    [
        (IRCR, 5, {}),
        (IRCR, 5, {"rescale": False}),
        (RRD, 20, {"reward_net_arch": (32,)}),
        (RRD, 20, {"reward_net_arch": (32,), "subset_size": 10, "unbiased": True}),
        (TrajectorySAC, 5, {"history_kwargs": {"hidden_size": 16}}),
        (TrajectorySAC, 5, {"history": "singleton"}),
        (TrajectoryTD3, 5, {"history": "pairwise"}),
    ],
)
def test_baselines(cls, interval, options):
    weight = {5: 0.5, 20: 3}[interval]
    assert train_and_score(cls, interval, weight, **options) > 0.5 > score_control(SAC, interval, weight)


class LineEnv(gym.Env):
    """Terminates with reward 1 at the right end of a line."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 0.5, 1)
        return np.float32(self.x), {}

    def step(self, action):
        self.x = np.clip(self.x + 0.25 * action, -1, 1)
        return np.float32(self.x), float(self.x[0] == 1), self.x[0] == 1, False, {}


def test_a_sparse_goal_is_reached_without_delay():
    def measure_longest_episode(cls):
        env = Monitor(gym.wrappers.TimeLimit(LineEnv(), 30))
        model = make_small_model(cls, env, learning_starts=1000, learning_rate=3e-3, gamma=0.9, ent_coef=0.005)
        return max(evaluate_policy(model.learn(2000), env, 20, return_episode_rewards=True)[1])

    # The goal is 8 steps from the far end. The control redistributes the goal's reward, which rewards stalling.
    assert measure_longest_episode(HCSAC) <= 10 < measure_longest_episode(partial(IRCR, rescale=False))
