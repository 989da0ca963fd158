"""HCPPO's accelerated update against PPO's own, and the cases in which it leaves the update to PPO."""

from unittest.mock import patch

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.distributions import CategoricalDistribution, DiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import nn
from torch.testing import assert_close

from sb3_delayed import HCPPO
from sb3_delayed.learners.ppo import train_ppo
from tests.envs import SignMatchEnv
from tests.test_gate import ignore_arguments, wrap_method


def make_env(action_space, kind="vector"):
    """Return an environment with a dense reward that depends on every value of the action."""
    env = SignMatchEnv(kind)
    return gym.wrappers.TransformAction(env, lambda action: [np.sum(action) - 0.4], action_space)


BOX, DISCRETE = spaces.Box(-1, 1, (2,)), spaces.Discrete(3)


def compare_with_ppo(env, modify=ignore_arguments, policy="MlpPolicy", policy_kwargs=None, **options):
    """Assert that both classes train and log alike, and return HCPPO's count of accelerated calls and the model."""
    # A large epsilon, because Adam otherwise amplifies the rounding errors in gradients that are nearly zero.
    policy_kwargs = {"net_arch": [8, 8], "optimizer_kwargs": {"eps": 1e-2}} | (policy_kwargs or {})
    options = {"n_steps": 32, "batch_size": 16, "n_epochs": 4, "learning_rate": 0.03, "ent_coef": 0.1} | options
    results = []
    with patch("sb3_delayed.algorithms.on_policy.train_ppo", wraps=train_ppo) as spy:
        for cls in (PPO, HCPPO):
            model = cls(policy, env, policy_kwargs=dict(policy_kwargs), seed=0, device="cpu", **options)
            modify(model)
            initial = model.policy.parameters_to_vector()
            model.learn(64)
            assert np.abs(model.policy.parameters_to_vector() - initial).max() > 1e-2
            logged = model.logger.name_to_value
            results.append((model.policy.state_dict(), {k: float(v) for k, v in logged.items() if "train/" in k}))
    assert_close(results[1], results[0], atol=5e-5, rtol=1e-4)
    return spy.call_count, model


@pytest.mark.parametrize("action_space", [BOX, DISCRETE], ids=["box", "discrete"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"clip_range_vf": 0.05, "vf_coef": 2.0, "max_grad_norm": 100},
        {"normalize_advantage": False, "clip_range": lambda remaining: 0.05 + 0.1 * remaining},
        {"learning_rate": lambda remaining: 0.01 + 0.05 * remaining},
        {"policy_kwargs": {"activation_fn": nn.ReLU, "net_arch": {"pi": [], "vf": [5]}, "log_std_init": -0.5}},
        {"policy_kwargs": {"share_features_extractor": False}},
    ],
    ids=lambda options: ",".join(options.get("policy_kwargs", options)),
)
def test_the_accelerated_update_matches_ppo(action_space, options):
    assert compare_with_ppo(make_env(action_space), **options)[0] == 2


@pytest.mark.parametrize("action_space", [BOX, DISCRETE], ids=["box", "discrete"])
def test_clipping_and_early_stopping_match_ppo(action_space):
    _, model = compare_with_ppo(make_env(action_space), clip_range=0.02, target_kl=0.002)
    assert model.logger.name_to_value["train/clip_fraction"] > 0
    assert model._n_updates < 2 * model.n_epochs


def test_a_last_minibatch_of_one_row_is_not_normalized():
    with pytest.warns(UserWarning, match="truncated mini-batch"):
        assert compare_with_ppo(make_env(BOX), batch_size=31)[0] == 2


@pytest.mark.parametrize("kind", ["matrix", "discrete", "multi-discrete", "multi-binary"])
def test_flat_observation_spaces_are_accelerated(kind):
    assert compare_with_ppo(make_env(BOX, kind))[0] == 2


@pytest.mark.parametrize(
    "options",
    [
        {"env": make_env(spaces.MultiDiscrete([2, 3]))},
        {"env": make_env(spaces.MultiBinary(2))},
        {"env": make_env(BOX, "dict"), "policy": "MultiInputPolicy"},
        {"use_sde": True},
        {"policy": type("DerivedPolicy", (ActorCriticPolicy,), {})},
        {"policy_kwargs": {"activation_fn": nn.GELU}},
        {"policy_kwargs": {"optimizer_class": th.optim.AdamW}},
        {"modify": lambda model: model.policy.value_net.register_forward_hook(ignore_arguments)},
    ],
)
def test_other_models_take_the_plain_path(options):
    assert compare_with_ppo(**{"env": make_env(BOX)} | options)[0] == 0


@pytest.mark.parametrize(
    ("owner", "name", "action_space"),
    [
        (PPO, "train", BOX),
        (ActorCriticPolicy, "evaluate_actions", BOX),
        (ActorCriticPolicy, "_get_action_dist_from_latent", BOX),
        (MlpExtractor, "forward_critic", BOX),
        (DiagGaussianDistribution, "entropy", BOX),
        (CategoricalDistribution, "log_prob", DISCRETE),
    ],
)
def test_a_patched_method_is_called(owner, name, action_space):
    with wrap_method(owner, name):
        assert compare_with_ppo(make_env(action_space))[0] == 0


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_loss_that_is_not_finite_stops_training():
    model = HCPPO("MlpPolicy", make_env(BOX), n_steps=16, batch_size=16, vf_coef=np.inf, device="cpu")
    with pytest.raises(ValueError, match="train/loss=nan is not finite"):
        model.learn(16)
