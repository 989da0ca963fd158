"""LIRPG's formulas. ``test_rudder.py`` tests the code shared with RUDDER."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv
from torch import nn

from sb3_delayed.baselines.lirpg import LIRPG
from sb3_delayed.baselines.meta_gradient import (
    DiscountedSums,
    LogProbability,
    compute_clipped_surrogate,
    compute_virtual_adam_step,
)
from tests.test_rudder import (
    SMALL_OPTIONS,
    CueMatchEnv,
    ScriptedRewardEnv,
    make_delayed_cue_envs,
    make_delayed_pendulums,
)


def compute_reference_sums(terms, dones, decay):
    """Run the backward recursion of GAE over ``(time, envs)``, flattened one environment after another."""
    total, rows = 0, []
    for term, done in zip(terms.flip(0), th.as_tensor(dones).flip(0), strict=True):
        total = term + decay * ~done * total
        rows.insert(0, total)
    return th.stack(rows).T.flatten()


@pytest.mark.parametrize("decay", [0, 0.5, 0.94, 1])
def test_discounted_sums_match_the_recursion(decay):
    rng = np.random.default_rng(0)
    terms, dones = th.tensor(rng.normal(size=(100, 3))), rng.random((100, 3)) < 0.02
    step_indices = th.tensor(rng.permutation(300)[:40])
    sums = DiscountedSums(dones, decay, th.device("cpu"))(terms.T.flatten().__getitem__, step_indices)
    th.testing.assert_close(sums, compute_reference_sums(terms, dones, decay)[step_indices], atol=1e-6, rtol=0)


def test_reward_network_is_a_tanh_network():
    net = LIRPG("MlpPolicy", CueMatchEnv(), seed=0).reward_net
    inputs = expected = th.randn(5, 3)
    for layer in net[::2]:
        expected = layer(expected).tanh()
    th.testing.assert_close(net(inputs), expected)


def test_clipped_surrogate_matches_known_values():
    ratios, advantages = th.tensor([2, 2, 0.5, 0.5]), th.tensor([1.0, -1, 10, -10])
    assert compute_clipped_surrogate(ratios.log(), advantages, 0.2).item() == pytest.approx(-(1.2 - 2 + 5 - 8) / 4)


@pytest.mark.parametrize("max_grad_norm", [0.01, 100])
def test_virtual_step_matches_adam(max_grad_norm):
    th.manual_seed(0)
    net = nn.Linear(3, 2)
    optimizer = th.optim.Adam(net.parameters(), 0.1, eps=1e-5)
    for _ in range(3):
        loss = net(th.randn(4, 3)).square().mean()
        updated_parameters = compute_virtual_adam_step(loss, dict(net.named_parameters()), optimizer, max_grad_norm)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), max_grad_norm)
        optimizer.step()
        th.testing.assert_close(updated_parameters, dict(net.named_parameters()))


def test_meta_gradient_by_finite_differences():
    env = DummyVecEnv([lambda: ScriptedRewardEnv([0, 0, 3]), lambda: ScriptedRewardEnv([0, 1, 0, 0, -2])])
    options = {"learning_rate": 0.01, "max_grad_norm": 1e9, "ent_coef": 0.1, "intrinsic_coef": 0.7}
    model = LIRPG(
        "MlpPolicy", env, reward_net_arch=[3], policy_kwargs={"net_arch": [4]}, **options, **SMALL_OPTIONS
    ).learn(32)
    indices = np.array([0, 3, 4, 7, 8, 9, 13, 14])
    targets, batch = model._meta_targets, model.rollout_buffer._get_samples(indices)
    extrinsic = targets.extrinsic_advantages[indices]
    advantages = model._compute_advantages(batch, th.tensor(indices))
    meta_loss = model._compute_meta_loss(LogProbability(model.policy), batch, advantages, extrinsic)
    gradient = nn.utils.parameters_to_vector(th.autograd.grad(meta_loss, list(model.reward_net.parameters())))

    # The same objective in double precision, by in-place steps on copies and with no second derivative.
    dones = np.array([[(t + 1) % 3 == 0, (t + 1) % 5 == 0] for t in range(8, 16)])
    reward_net, second_moments = copy.deepcopy(model.reward_net).double(), {}
    obs = batch.observations.double()

    def compute_ppo_loss(policy, weights):
        mean = policy.action_net(policy.mlp_extractor.forward_actor(obs))
        normal = th.distributions.Normal(mean, policy.log_std.exp())
        ratio = (normal.log_prob(batch.actions).sum(1) - batch.old_log_prob).exp()
        weights = (weights - weights.mean()) / weights.std()
        return -th.min(ratio * weights, ratio.clamp(0.8, 1.2) * weights).mean(), normal.entropy().mean()

    def compute_objective(weights):
        nn.utils.vector_to_parameters(weights, reward_net.parameters())
        change = reward_net(targets.state_actions.double())[:, 0].detach() - targets.intrinsic_rewards
        sums = compute_reference_sums(change.view(2, 8).T, dones, model.gamma * model.gae_lambda)
        policy = type(model.policy)(**model.policy._get_constructor_parameters()).double()
        policy.load_state_dict(model.policy.state_dict())
        loss, entropy = compute_ppo_loss(policy, batch.advantages + 0.7 * sums[indices])
        (loss - 0.1 * entropy).backward()
        for (name, value), original in zip(policy.named_parameters(), model.policy.parameters(), strict=True):
            if value.grad is not None:
                state = model.policy.optimizer.state[original]
                count = state["step"].item() + 1
                first = (0.9 * state["exp_avg"] + 0.1 * value.grad) / (1 - 0.9**count)
                second = second_moments.setdefault(name, 0.999 * state["exp_avg_sq"] + 0.001 * value.grad**2)
                value.data -= 0.01 * first / ((second / (1 - 0.999**count)).sqrt() + 1e-5)
        return compute_ppo_loss(policy, extrinsic.double())[0].item()

    weights = nn.utils.parameters_to_vector(reward_net.parameters()).detach()
    assert compute_objective(weights) == pytest.approx(meta_loss.item(), abs=1e-5)  # also fixes the second moments
    differences = [
        (compute_objective(weights + h) - compute_objective(weights - h)) / 2e-5 for h in 1e-5 * th.eye(len(weights))
    ]
    assert gradient.norm() > 1e-4
    assert gradient.tolist() == pytest.approx(differences, abs=1e-3 * gradient.norm().item())


@pytest.mark.parametrize("terminates", [True, False])
def test_both_advantages_match_gae_on_their_own_rewards_and_values(terminates):
    frozen = {"learning_rate": 0, "reward_learning_rate": 0, "value_learning_rate": 0}
    env = ScriptedRewardEnv([0, -1, 0, 0, 4], ends=[4], terminates=terminates)
    model = LIRPG("MlpPolicy", env, intrinsic_coef=2, extrinsic_coef=0.5, **frozen, **SMALL_OPTIONS).learn(8)
    states, buffer = th.tensor([0.0, 1, 2, 3, 4, 0, 1, 2])[:, None], model.rollout_buffer
    extrinsic = th.tensor([0.0, -1, 0, 0, 4, 0, -1, 0])[:, None]
    intrinsic = model.reward_net(th.cat([states, th.tensor(buffer.actions).clamp(-1, 1)], 1))

    def compute_gae(rewards, value):
        errors = rewards + 0.99 * value(states + 1) * ((states < 4) | (not terminates)) - value(states)
        return compute_reference_sums(errors, states == 4, 0.99 * 0.95).detach()

    th.testing.assert_close(model._meta_targets.extrinsic_advantages, compute_gae(extrinsic, model.extrinsic_value_net))
    mixed = compute_gae(2 * intrinsic + 0.5 * extrinsic, model.policy.predict_values)
    th.testing.assert_close(th.tensor(buffer.advantages[:, 0]), mixed)


def test_matches_ppo_without_the_intrinsic_reward():
    options = {**SMALL_OPTIONS, "batch_size": 16, "n_epochs": 3, "clip_range_vf": 0.5}
    policies = []
    for algorithm, extra_options in [(PPO, {}), (LIRPG, {"intrinsic_coef": 0, "extrinsic_coef": 1})]:
        model = algorithm("MlpPolicy", make_delayed_pendulums(), **options, **extra_options)
        th.manual_seed(1)
        policies.append(model.learn(32).policy.parameters_to_vector())
    np.testing.assert_allclose(*policies, atol=1e-5)


def test_shared_features_extractor_keeps_its_own_parameters():
    class Extractor(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 4)
            self.layer = nn.Linear(3, 4)

        def forward(self, obs):
            return self.layer(obs)

    model = LIRPG(
        "MlpPolicy", gym.make("Pendulum-v1"), policy_kwargs={"features_extractor_class": Extractor}, **SMALL_OPTIONS
    )
    weight = model.policy.features_extractor.layer.weight
    initial_weight = weight.detach().clone()
    assert model.learn(16).policy.features_extractor.layer.weight is weight
    assert not th.equal(weight, initial_weight)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"intrinsic_coef": 0}, "no reward"),
        ({"reward_learning_rate": -1}, "reward_learning_rate"),
        ({"reward_net_arch": 64}, "reward_net_arch"),
        ({"policy_kwargs": {"optimizer_class": th.optim.SGD}}, "Adam"),
    ],
)
def test_invalid_options_raise(option, message):
    with pytest.raises(ValueError, match=message):
        LIRPG("MlpPolicy", CueMatchEnv(), **option)


def test_learns_a_delayed_task_from_the_intrinsic_reward_alone():
    model = LIRPG(
        "MlpPolicy", make_delayed_cue_envs(), n_steps=64, n_epochs=4, reward_learning_rate=1e-3, seed=0
    ).learn(12288)
    assert np.mean([episode["r"] for episode in model.ep_info_buffer]) > 8.5
