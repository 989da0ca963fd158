"""On a dense reward, the algorithms are SB3's: the same seed gives the same weights, to rounding."""

import inspect
import subprocess
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from sb3_contrib import TQC, CrossQ
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.policies import ContinuousCritic
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from stable_baselines3.sac.policies import SACPolicy
from torch import nn
from torch.testing import assert_close

from sb3_delayed import HCDQN, HCSAC, HCTD3, HCTQC, HCCrossQ
from sb3_delayed.baselines import IRCR
from tests.envs import SignMatchEnv, get_policy_name, make_small_model


class BatchNormExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 6)
        self.layers = nn.Sequential(nn.BatchNorm1d(observation_space.shape[0]), nn.Linear(3, 6), nn.Tanh())

    def forward(self, obs):
        return self.layers(obs)


class DoubledCritic(ContinuousCritic):
    def forward(self, obs, actions):
        return tuple(2 * q for q in super().forward(obs, actions))


class CustomPolicy(SACPolicy):
    def make_critic(self, features_extractor=None):
        return DoubledCritic(**self._update_features_extractor(self.critic_kwargs, features_extractor))


def make_short_pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=12)


def assert_same_training(actual_class, expected_class, make_env=make_short_pendulum, steps=42, **options):
    reference, model = (
        make_small_model(cls, make_env(), **options).learn(steps) for cls in (expected_class, actual_class)
    )
    untrained = make_small_model(expected_class, make_env(), **options)
    assert not np.allclose(reference.policy.parameters_to_vector(), untrained.policy.parameters_to_vector())
    assert_close(model.policy.state_dict(), reference.policy.state_dict(), atol=2e-5, rtol=1e-4)
    for key, value in reference.logger.name_to_value.items():
        if key.startswith("train/"):
            assert model.logger.name_to_value[key] == pytest.approx(value, rel=1e-3, abs=1e-5), key


PAIRS = [(HCSAC, SAC), (HCTD3, TD3), (HCTQC, TQC)]
SHARED = {"features_extractor_class": BatchNormExtractor, "share_features_extractor": True}


@pytest.mark.parametrize(("actual_class", "expected_class"), PAIRS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"steps": 32},  # one update of the critics, and then one of everything
        {"policy_kwargs": {"net_arch": [256, 256]}, "batch_size": 128, "steps": 34},
        {"policy_kwargs": {"net_arch": {"pi": [], "qf": [8, 9, 10]}, "n_critics": 3}},
        {"policy_kwargs": {"activation_fn": nn.GELU, "n_critics": 1}},
        {"policy_kwargs": {"optimizer_class": th.optim.SGD, "optimizer_kwargs": {"momentum": 0.5}}},
        {"policy_kwargs": {"optimizer_class": th.optim.AdamW}},
        {"policy_kwargs": {"features_extractor_class": BatchNormExtractor}},
        {"policy_kwargs": SHARED},
        {"learning_rate": lambda remaining: 1e-2 * remaining, "tau": 0.3, "gamma": 0.5},
        {"train_freq": (1, "episode"), "gradient_steps": -1},
        {"train_freq": 4, "gradient_steps": 3},
        {"n_steps": 3},
        {"action_noise": NormalActionNoise(np.zeros(1), np.ones(1))},
        {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}},
        {"make_env": lambda: VecNormalize(make_vec_env(make_short_pendulum), clip_reward=0.2)},
        {"make_env": lambda: VecFrameStack(make_vec_env(make_short_pendulum), 3)},
    ],
    ids=lambda options: ",".join(options.get("policy_kwargs", options)),
)
def test_options(actual_class, expected_class, options):
    assert_same_training(actual_class, expected_class, **options)


@pytest.mark.parametrize(("actual_class", "expected_class"), PAIRS)
@pytest.mark.parametrize("kind", SignMatchEnv.SPACES)
def test_observation_spaces(actual_class, expected_class, kind):
    # Plain gradient steps: Adam would amplify the rounding in gradients that are all but zero.
    options = {
        "policy": get_policy_name(kind),
        "policy_kwargs": {"optimizer_class": th.optim.SGD},
        "learning_rate": 0.05,
    }
    assert_same_training(actual_class, expected_class, lambda: SignMatchEnv(kind), steps=34, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"use_sde": True, "sde_sample_freq": 2},
        {"ent_coef": 0.2},
        {"ent_coef": "auto_0.5", "target_entropy": 3},
        {"target_update_interval": 2, "gradient_steps": 3, "tau": 0.5},
        {"policy": CustomPolicy},
    ],
)
def test_sac_options(options):
    assert_same_training(HCSAC, SAC, **options)


def test_td3_options():
    assert_same_training(HCTD3, TD3, policy_delay=3, target_policy_noise=1.0, target_noise_clip=0.3)


def test_tqc_options():
    assert_same_training(HCTQC, TQC, top_quantiles_to_drop_per_net=0, policy_kwargs={"n_quantiles": 3}, use_sde=True)


@pytest.mark.parametrize(
    "options", [{}, {"policy_delay": 1, "n_steps": 3}, {"use_sde": True}, {"ent_coef": 0.1, "gradient_steps": 2}]
)
@pytest.mark.parametrize("warmup_steps", [3, 1000])
def test_crossq(options, warmup_steps):
    # Plain gradient steps: Adam would amplify the rounding in the biases that normalization cancels.
    plain = {"optimizer_class": lambda parameters, lr, **_: th.optim.SGD(parameters, lr)}
    assert_same_training(HCCrossQ, CrossQ, policy_kwargs={"renorm_warmup_steps": warmup_steps, **plain}, **options)


@pytest.mark.parametrize(
    ("kind", "extra"),
    [*((kind, {}) for kind in SignMatchEnv.SPACES), ("vector", {"max_grad_norm": 0.01, "n_steps": 2, "tau": 0.5})],
)
def test_dqn(kind, extra):
    options = extra | {
        "policy": get_policy_name(kind),
        "policy_kwargs": {"optimizer_class": th.optim.SGD},
        "learning_rate": 0.05,
    }
    env = partial(SignMatchEnv, kind, scale=3.0, discrete=True)
    assert_same_training(HCDQN, DQN, env, steps=60, target_update_interval=7, **options)


@pytest.mark.parametrize(("actual_class", "expected_class"), PAIRS)
@pytest.mark.parametrize("history", ["singleton", "pairwise", "gru"])
@pytest.mark.parametrize("objective", ["spread", "paper"])
def test_every_history_and_objective(actual_class, expected_class, history, objective):
    assert_same_training(partial(actual_class, history=history, objective=objective), expected_class)


def test_the_uniform_split_of_a_dense_reward_is_sac():
    assert_same_training(partial(IRCR, rescale=False), SAC)


@pytest.mark.parametrize(("actual_class", "expected_class"), [*PAIRS, (HCCrossQ, CrossQ), (HCDQN, DQN)])
def test_signature_extends_the_base_algorithms(actual_class, expected_class):
    parameters, base_parameters = (
        list(inspect.signature(cls).parameters.values()) for cls in (actual_class, expected_class)
    )
    assert issubclass(actual_class, expected_class)
    assert parameters[: len(base_parameters)] == base_parameters
    added = ["history", "history_kwargs", "reg_coef", "objective", "overlap", "detect_prizes"]
    assert [p.name for p in parameters[len(base_parameters) :]] == added
    model = actual_class("MlpPolicy", "CartPole-v1" if expected_class is DQN else "Pendulum-v1", 0.25, 77)
    assert (model.learning_rate, model.buffer_size) == (0.25, 77)


@pytest.mark.parametrize(("actual_class", "expected_class"), PAIRS)
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("obs", [np.ones(3), np.ones((1, 3), np.float32), np.ones((5, 3)), [1.0, 0.0, 2.0]])
def test_predict(actual_class, expected_class, deterministic, obs):
    model, reference = (
        make_small_model(cls, make_short_pendulum()).predict(obs, deterministic=deterministic)[0]
        for cls in (actual_class, expected_class)
    )
    assert_close(model, reference)


GLOBAL_SETTINGS_SCRIPT = """
import torch as th

def get_settings():
    precision, subnormal = th.get_float32_matmul_precision(), (th.tensor(1e-40) * 1).item()
    validates = th.distributions.Distribution._validate_args
    return th.get_num_threads(), th.backends.mkldnn.enabled, th.is_grad_enabled(), precision, subnormal, validates

expected = get_settings()
import sb3_delayed
assert get_settings() == expected, "import"
sb3_delayed.HCSAC("MlpPolicy", "DelayedPendulum-v1", buffer_size=50, learning_starts=30, device="cpu").learn(35)
assert get_settings() == expected, "learn"
"""


def test_import_and_training_change_no_global_setting():
    result = subprocess.run([sys.executable, "-c", GLOBAL_SETTINGS_SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
