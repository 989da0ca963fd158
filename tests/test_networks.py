"""The fused layers and optimizer steps, against plain torch and SB3."""

import gc
from copy import deepcopy
from functools import partial

import pytest
import torch as th
from sb3_contrib.common.torch_layers import BatchRenorm1d
from sb3_contrib.common.utils import quantile_huber_loss
from stable_baselines3 import SAC
from torch import nn
from torch.testing import assert_close

from sb3_delayed.accelerated import (
    can_accelerate,
    differentiate_huber_loss,
    differentiate_quantile_loss,
    sample_actions,
    unroll_gru,
)
from sb3_delayed.accelerated.passes import forward_networks
from sb3_delayed.learners.accelerated_operations import AcceleratedOperations
from sb3_delayed.learners.operations import Operations
from sb3_delayed.networks.history import make_history


@pytest.fixture(autouse=True)
def seed_torch():
    th.manual_seed(0)


def assert_same_values_and_gradients(actual, expected, inputs):
    weights = th.randn_like(expected)
    assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    assert_close(*(th.autograd.grad((out * weights).sum(), inputs) for out in (actual, expected)), atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("width", [8, 256])
@pytest.mark.parametrize("n_networks", [1, 3])
@pytest.mark.parametrize(
    "layers",
    [
        lambda n: [nn.Linear(23, n), nn.ReLU(), nn.Linear(n, n), nn.ReLU(), nn.Linear(n, 1)],
        lambda n: [nn.Linear(23, n), nn.Linear(n, n), nn.ReLU()],
        lambda n: [nn.Linear(23, n), nn.Tanh(), nn.Linear(n, 1), nn.Tanh()],
        lambda n: [nn.Linear(23, n), nn.ReLU(), nn.Tanh(), nn.Linear(n, 1)],
        lambda n: [nn.ReLU(), nn.Linear(23, n, bias=False), nn.LayerNorm(n), nn.Linear(n, n), nn.Tanh()],
    ],
)
@pytest.mark.parametrize("onednn", {False, th.backends.mkldnn.is_available()})
def test_forward_networks_matches_torch(layers, n_networks, width, onednn, monkeypatch):
    monkeypatch.setattr("sb3_delayed.accelerated.kernels.PREFER_ONEDNN", onednn)
    networks = nn.ModuleList(nn.Sequential(*layers(width)) for _ in range(n_networks))
    x = th.randn(300, 23, requires_grad=True)
    for frozen, inputs in [(False, [x, *networks.parameters()]), (True, [x])]:
        assert_same_values_and_gradients(
            forward_networks(networks, x, frozen), th.cat([net(x) for net in networks], 1), inputs
        )


@pytest.mark.parametrize("shift", [0, 100])  # at 100, one network is never the least
def test_rows_without_gradient_are_skipped_exactly(shift):
    networks = [nn.Sequential(nn.Linear(9, 256), nn.ReLU(), nn.Linear(256, 1)) for _ in range(2)]
    networks[1][2].bias.data += shift
    x = th.randn(128, 9, requires_grad=True)
    expected = th.minimum(*(network(x) for network in networks))[:, 0]
    assert_same_values_and_gradients(forward_networks(networks, x, frozen=True).min(dim=1).values, expected, [x])


@pytest.mark.parametrize("warmup_steps", [0, 1000])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_batch_renormalization_matches_sb3_contrib(warmup_steps, training, frozen):
    make_renorm = partial(BatchRenorm1d, momentum=0.3, eps=0.1, warmup_steps=warmup_steps)
    actual = nn.Sequential(make_renorm(5), nn.Linear(5, 256), nn.ReLU(), make_renorm(256), nn.Linear(256, 1))
    for layer in (actual[0], actual[3]):
        for tensor in (layer.scale, layer.bias, layer.ra_mean, layer.ra_var):
            tensor.data.uniform_(0.5, 2)
    actual[1].bias.data[0] = -1000  # a unit with a variance of 0
    expected = deepcopy(actual.train(training))
    for scale in (1, 20, 0.1, 1):  # r and d reach their limits
        x, weights = (scale * (th.randn(64, 5) + 1)).requires_grad_(), th.randn(64, 1) * (th.rand(64, 1) < 0.5)
        results = []
        for network, output in ((actual, forward_networks([actual], x, frozen)), (expected, expected(x))):
            grads = th.autograd.grad((output * weights).sum(), [x] if frozen else [x, *network.parameters()])
            results.append((output, grads, network.state_dict()))
        assert_close(*results, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("critic_count", "quantile_count", "target_count"), [(1, 1, 1), (2, 25, 46), (3, 4, 2)])
def test_quantile_loss_matches_sb3_contrib(critic_count, quantile_count, target_count):
    values, targets = th.randn(9, critic_count * quantile_count, requires_grad=True), 2 * th.randn(9, target_count)
    loss = quantile_huber_loss(values.view(9, critic_count, -1), targets[:, None], sum_over_quantiles=False)
    actual = differentiate_quantile_loss(values.detach(), targets, critic_count)
    assert_close(actual, (loss, *th.autograd.grad(loss, values)), atol=1e-7, rtol=1e-4)


def test_huber_loss_matches_torch():
    values, targets, actions = th.randn(30, 4, requires_grad=True), th.randn(30, 1), th.randint(4, (30, 1))
    loss = nn.functional.smooth_l1_loss(values.gather(1, actions), targets)
    assert_close(differentiate_huber_loss(values.detach(), targets, actions), (loss, *th.autograd.grad(loss, values)))


def test_hooks_disable_acceleration():
    network = nn.Sequential(nn.Linear(3, 3), nn.ReLU())
    assert can_accelerate([network])
    network[0].register_forward_hook(lambda module, inputs, output: output * 0 + 7)
    assert not can_accelerate([network])


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ELU])
@pytest.mark.parametrize("log_std", [0.0, 2.0])  # at 2, about half are clamped
def test_gaussian_actor_matches_sb3(activation, log_std):
    actor = SAC("MlpPolicy", "Pendulum-v1", buffer_size=1, policy_kwargs={"activation_fn": activation}).actor
    actor.log_std.bias.data += log_std
    obs, next_obs = th.randn(2, 50, 3)
    th.manual_seed(1)
    actions, log_prob, *actual_next = AcceleratedOperations().sample_actions(actor, obs, next_obs)
    th.manual_seed(1)
    (expected_actions, expected_log_prob), expected_next = actor.action_log_prob(obs), actor.action_log_prob(next_obs)
    # Where tanh saturates, one rounding of the action decides the logarithm of its slope.
    unsaturated, next_unsaturated = expected_actions.abs()[:, 0] < 0.99, expected_next[0].abs()[:, 0] < 0.99
    actual, expected = th.cat([actions, log_prob], 1), th.cat([expected_actions, expected_log_prob[:, None]], 1)
    assert_same_values_and_gradients(actual[unsaturated], expected[unsaturated], list(actor.parameters()))
    assert_close(actual_next[0], expected_next[0])
    assert_close(actual_next[1][next_unsaturated, 0], expected_next[1][next_unsaturated], atol=1e-4, rtol=1e-4)
    assert not any(tensor.requires_grad for tensor in actual_next[:2])


@pytest.mark.parametrize(("time", "batch"), [(1, 1), (1, 5), (7, 1), (20, 30)])
def test_unroll_gru_matches_torch(time, batch):
    cell, x = nn.GRUCell(40, 48), th.randn(time, batch, 40, requires_grad=True)
    states = [None]
    for step in x:
        states.append(cell(step, states[-1]))
    assert_same_values_and_gradients(unroll_gru(cell, x), th.stack(states[1:]), [x, *cell.parameters()])


@pytest.mark.parametrize(
    ("history", "options", "n_parameters", "reg_coef"),
    [
        ("singleton", None, (5 * 64 + 64) + (64 * 64 + 64) + 65, 0.05),
        ("pairwise", None, 2 * (64 + 64 * 64 + 64 + 65) + 15 * 64, 0.5),
        ("pairwise", {"k": 3}, 4 * (48 + 48 * 48 + 48 + 49) + 35 * 48, 5),
        ("gru", None, (5 * 48 + 48) + 6 * (48 * 48 + 48) + 49, 5),
    ],
)
def test_history_networks_are_causal_and_have_the_papers_sizes(history, options, n_parameters, reg_coef):
    network, steps = make_history(history, 5, options), th.randn(3, 6, 5)
    assert (sum(p.numel() for p in network.parameters()), network.default_reg_coef) == (n_parameters, reg_coef)
    for time in range(1, 6):
        assert_close(network(steps[:, :time]), network(steps)[:, :time])


@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda parameters: th.optim.Adam(parameters, lr=0.01, betas=(0.8, 0.9), eps=1e-3),
        lambda parameters: th.optim.Adam(parameters, lr=0.01, weight_decay=0.1, amsgrad=True),
        lambda parameters: th.optim.AdamW(parameters, lr=0.01),
        lambda parameters: th.optim.RMSprop(parameters, lr=0.01),
    ],
)
def test_optimizer_steps_match_torch(make_optimizer):
    actual = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    expected, x = deepcopy(actual), th.randn(9, 4)
    actual_optimizers, expected_optimizers = (
        [make_optimizer(layer.parameters()) for layer in net] for net in (actual, expected)
    )
    operations = AcceleratedOperations() if can_accelerate([actual], actual_optimizers) else Operations()
    for step in range(9):
        for optimizers in (actual_optimizers, expected_optimizers):
            if step == 3:
                optimizers[0].load_state_dict(deepcopy(optimizers[0].state_dict()))
            if step == 4:
                optimizers[0].state.clear()
            if step == 6:
                optimizers[1].param_groups[0]["lr"] = 0.1
        operations.minimize(actual(x).square().mean(), actual_optimizers)
        expected.zero_grad()
        expected(x).square().mean().backward()
        for optimizer in expected_optimizers:
            optimizer.step()
    assert_close(actual.state_dict(), expected.state_dict())


def test_moments_without_a_gradient_are_flushed_to_zero():
    """With torch alone, they decay to subnormal numbers, which are slow."""
    actual, expected = (nn.Parameter(th.ones(40)) for _ in range(2))
    optimizer, reference = (th.optim.Adam([weights], betas=(0.9, 0.9), fused=True) for weights in (actual, expected))
    sizes = th.logspace(-18, 1, 40)
    for step in range(1200):
        gradient = sizes * ((th.arange(40) % 2 == 0) | (step < 10))  # odd entries have no gradient after step 10
        AcceleratedOperations().minimize(actual @ gradient, [optimizer])
        expected.grad = gradient
        reference.step()
    assert_close(actual, expected, rtol=0, atol=2e-7)
    for key in ("exp_avg", "exp_avg_sq"):
        assert 0 < reference.state[expected][key][-1] < th.finfo().tiny
        assert not optimizer.state[actual][key][1::2].any()


def test_fused_nodes_free_their_activations():
    network = nn.Sequential(nn.Linear(3, 3), nn.ReLU())
    actor = SAC("MlpPolicy", "Pendulum-v1", buffer_size=1).actor

    def count_live_tensors(n_passes):
        for _ in range(n_passes):
            x = th.randn(4, 3)
            (forward_networks([network], x).sum() + sum(sample_actions(actor, x, x)).sum()).backward()
        return sum(type(item) is th.Tensor for item in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        assert count_live_tensors(1) == count_live_tensors(10)
    finally:
        gc.enable()
