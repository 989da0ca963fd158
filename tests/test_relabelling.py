"""The formulas of IRCR and RRD, against values calculated by hand or by enumeration."""

from itertools import combinations

import numpy as np
import pytest
import torch as th

from sb3_delayed.baselines import IRCR, RRD
from sb3_delayed.baselines.ircr import RewardExtremes
from sb3_delayed.baselines.rrd import compute_rrd_loss, sample_subsets
from tests.envs import ScriptedEnv, make_small_model
from tests.reference import BufferPair


def sample_rewards_by_step(model):
    batch = model._sample_batch(200)[0]
    return dict(zip(batch.observations.flatten().int().tolist(), batch.rewards.flatten().tolist(), strict=True))


@pytest.mark.parametrize(
    ("rescale", "n_steps", "expected"),
    [
        (False, 1, [3, 3, -1, -1, -1, 7]),
        (True, 1, [0.5, 0.5, 0, 0, 0, 1]),
        (False, 2, [4.5, 2.5, -1.5, -1.5, 2.5, 7]),
    ],
)
def test_ircr_matches_known_values(rescale, n_steps, expected):
    model = make_small_model(
        IRCR, ScriptedEnv([0, 6, 0, 0, -3, 7, 0, 0]), rescale=rescale, n_steps=n_steps, gamma=0.5
    ).learn(8)
    assert sample_rewards_by_step(model) == pytest.approx(
        dict(enumerate(expected))
    )  # the unrewarded last steps are never sampled


def test_ircr_with_equal_extremes():
    assert set(sample_rewards_by_step(make_small_model(IRCR, ScriptedEnv([0, 4, 2])).learn(6)).values()) == {0}


def test_ircr_extremes_follow_the_ring(monkeypatch):
    monkeypatch.setattr(RewardExtremes, "BLOCK_SIZE", 4)
    rng, pair, extremes, uniform_rewards = np.random.default_rng(0), BufferPair(15, 1), RewardExtremes(), []
    for _ in range(60):
        length, interval_reward = rng.integers(1, 4), rng.normal()
        for step in range(1, length + 1):
            pair.add([(interval_reward * (step == length), None, None)])
        uniform_rewards += [np.nan] * (length - 1) + [interval_reward / length]
        assert extremes(pair.actual) == pytest.approx(
            (np.nanmin(uniform_rewards[-15:]), np.nanmax(uniform_rewards[-15:]))
        )


def compute_loss(predictions, length, interval_reward, unbiased):
    table = th.tensor([[len(predictions)], [length], [interval_reward]], dtype=th.float64)
    predictions = th.tensor(predictions, dtype=th.float64)
    return compute_rrd_loss(predictions, th.zeros(len(predictions), dtype=th.long), *table, unbiased).item()


@pytest.mark.parametrize("size", [2, 3, 6])
def test_rrd_by_enumeration(size):
    rewards, interval_reward = [1.0, -2.0, 0.5, 4.0, 0.0, 3.0], 5.0
    least_squares = (np.mean(rewards) - interval_reward / 6) ** 2
    penalty = np.var(rewards, ddof=1) / size * (1 - size / 6)
    for unbiased, expected in [(True, least_squares), (False, least_squares + penalty)]:
        assert np.mean(
            [compute_loss(subset, 6, interval_reward, unbiased) for subset in combinations(rewards, size)]
        ) == pytest.approx(expected)


def test_rrd_samples_distinct_steps_of_rewarded_intervals():
    np.random.seed(0)
    pair = BufferPair(99, 2).add_intervals([3, 30])
    pair.add([(0, None, None)] * 2)
    pair.actual.synchronize()
    index = pair.actual.index
    flat_indices, counts, last = sample_subsets(index, 8, 300)
    assert set(counts) == {3, 8}
    for subset, end in zip(np.split(flat_indices, counts.cumsum()[:-1]), last, strict=True):
        assert len(set(subset)) == len(subset)
        assert (pair.actual.get_last_steps(index.get_intervals(index.from_flat(subset))) == end).all()
        assert pair.actual.rewards.flat[end] == 1


def test_rrd_relabels_with_its_model_and_keeps_immediate_rewards():
    env = ScriptedEnv([-1, 0, 5], infos={1: {"interval_end": False}, 3: {"interval_end": True}})
    model = make_small_model(RRD, env).learn(3)
    inputs = th.tensor([[t, model.replay_buffer.actions[t, 0, 0], -1] for t in range(3)])
    expected = model.reward_model.network(inputs).flatten() + th.tensor([-1, 0, 0])
    assert sample_rewards_by_step(model) == pytest.approx(dict(enumerate(expected.tolist())), abs=1e-6)
