from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from matplotlib.figure import Figure
from stable_baselines3 import SAC
from torch.testing import assert_close

from sb3_delayed import HCSAC, HCTD3, DelayedReward
from sb3_delayed.analysis import (
    GradientVarianceCallback,
    plot_credit,
    plot_gradient_variance,
    plot_point_reach,
    point_reach_credit,
    trace_credit,
)
from sb3_delayed.analysis.variance import compute_gradient_statistics
from tests.envs import SignMatchEnv, make_pendulum, make_small_model
from tests.fixtures.make import get_weights


def test_credit_along_an_episode_follows_the_true_reward():
    model = make_small_model(HCSAC, DelayedReward(SignMatchEnv(), 6), learning_starts=600, learning_rate=3e-3).learn(
        900
    )
    trace = trace_credit(model, DelayedReward(SignMatchEnv(), 6), seed=0, deterministic=False)
    assert np.flatnonzero(trace.interval_ends).tolist() == [5, 11, 17, 19]
    assert trace.rewards[5] == pytest.approx(trace.dense_rewards[:6].sum())
    assert np.corrcoef(trace.credits, trace.dense_rewards)[0, 1] > 0.95
    true, credited = plot_credit(trace, Figure().subplots()).lines
    assert (true.get_ydata().tolist(), credited.get_ydata().tolist()) == (
        trace.dense_rewards.tolist(),
        trace.credits.tolist(),
    )


def test_the_heat_map_is_indexed_by_y_then_x():
    model = make_small_model(
        HCSAC, gym.make("PointReach-v0", phase=True), objective="paper", history_kwargs={"net_arch": []}
    )
    model.history_model.network.start_at_zero()
    model.history_model.network.terms[0][0].weight.data = th.tensor([[1.0, 10, 0, 0, 0]])
    credits = point_reach_credit(model, cells=2)
    assert credits == pytest.approx(np.array([[-5.5, -4.5], [4.5, 5.5]]))
    assert plot_point_reach(credits, Figure().subplots()).images[0].origin == "lower"


@pytest.mark.parametrize("cls", [HCSAC, HCTD3])
def test_gradient_variance_against_one_backward_pass_for_each_transition(cls):
    model, obs = make_small_model(cls, make_pendulum()), th.randn(12, 3)
    layer = model.actor.mu if cls is HCSAC else model.actor.mu[-2]
    values = model.critic(obs, model.actor._predict(obs, deterministic=True))[0]
    grads = [th.autograd.grad(value, list(layer.parameters()), retain_graph=True) for value in values]
    rows = th.stack([th.nn.utils.parameters_to_vector(grad) for grad in grads]).double()
    products = (rows @ rows.T)[~th.eye(12, dtype=bool)]  # those of distinct transitions estimate the squared mean
    actual = compute_gradient_statistics(model.actor, obs, lambda a: model.critic(obs, a)[0])
    assert actual == pytest.approx((rows.var(dim=0).sum().item(), products.mean().item()), rel=1e-4)


def test_callback_does_not_change_the_model():
    callback = GradientVarianceCallback(every=1, rnn_kwargs={"hidden_size": 8})
    model = make_small_model(HCSAC, make_pendulum()).learn(35, callback)
    before, measured = deepcopy(get_weights(model)), len(callback.variances["Q-RNN"])
    callback.on_step()
    assert len(callback.variances["Q-RNN"]) == measured + 1
    assert_close(get_weights(model), before, atol=0, rtol=0)


def test_the_callback_measures_both_critics_on_schedule():
    callback = GradientVarianceCallback(every=5, rnn_kwargs={"hidden_size": 8})
    make_small_model(HCSAC, make_pendulum()).learn(46, callback)
    assert {name: len(values) for name, values in callback.variances.items()} == {"HC-Singleton": 3, "Q-RNN": 3}
    assert [len(values) for values in callback.squared_norms.values()] == [3, 3]
    bars = plot_gradient_variance([callback.variances], Figure().subplots()).patches
    assert [bar.get_height() for bar in bars] == [np.mean(values) for values in callback.variances.values()]
    assert min(bar.get_height() for bar in bars) > 0
    for runs in ([], [callback.variances, GradientVarianceCallback().variances]):
        with pytest.raises(ValueError, match="no measurement"):
            plot_gradient_variance(runs)
    with pytest.raises(ValueError, match="SAC keeps no histories"):
        make_small_model(SAC, make_pendulum()).learn(1, callback)
