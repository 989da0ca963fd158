"""``RewardRedistributor`` on logged episodes, against known step rewards and a list-based reference."""

from copy import deepcopy
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from sb3_delayed import Episode, RewardRedistributor
from sb3_delayed.data.batches import IntervalBatch
from sb3_delayed.redistribution import fitting
from sb3_delayed.redistribution.features import TransitionFeatures
from sb3_delayed.redistribution.regression import solve_regression
from sb3_delayed.redistribution.state import Reservoir
from tests.envs import SignMatchEnv
from tests.histories import HISTORIES, RunningMax, evaluate_history

OBSERVATIONS, ACTIONS = spaces.Box(-np.inf, np.inf, (3,)), spaces.Box(-2, 2, (2,))


@pytest.fixture(autouse=True)
def limit_training(monkeypatch):
    monkeypatch.setattr(fitting, "MAX_EVALUATION_COUNT", 2)
    monkeypatch.setattr(fitting, "STEPS_PER_EVALUATION", 5)


def compute_linear_rewards(observations, actions):
    return observations[1:, 0] - observations[:-1, 0] + 2 * observations[1:, 1] ** 2 - actions[:, 0] ** 2 + 0.5


def make_episodes(count, compute_rewards=compute_linear_rewards, length=12, seed=0, size=3):
    """Return episodes with their return on the last step, and the step rewards of each."""
    rng, episodes, step_rewards = np.random.default_rng(seed), [], []
    for _ in range(count):
        observations, actions = rng.normal(size=(length + 1, size)), rng.uniform(-2, 2, (length, 2))
        step_rewards.append(compute_rewards(observations, actions))
        episodes.append(Episode(observations, actions, [0] * (length - 1) + [step_rewards[-1].sum()]))
    return episodes, step_rewards


def fit_redistributor(episodes, observation_space=OBSERVATIONS, action_space=ACTIONS, **options):
    redistributor = RewardRedistributor(observation_space, action_space, seed=0, device="cpu", **options)
    redistributor.report = redistributor.fit(episodes)
    return redistributor


def compute_correlation(redistributor, episodes, step_rewards):
    actual = np.concatenate([redistributor.redistribute_rewards(episode) for episode in episodes])
    return np.corrcoef(actual, np.concatenate(step_rewards))[0, 1]


def test_linear_step_rewards_are_recovered_from_few_episodes():
    redistributor, (episodes, expected) = fit_redistributor(make_episodes(40)[0]), make_episodes(3, seed=1)
    for episode, step_rewards in zip(episodes, expected, strict=True):
        assert redistributor.redistribute_rewards(episode) == pytest.approx(step_rewards, abs=0.25)
    report = redistributor.report
    assert (report.interval_count, report.redistributes) == (40, True)
    assert report.holdout_r2 > 0.99 > 0.5 > report.last_step_holdout_r2
    assert "too few" not in str(report)
    assert "too few" in str(fit_redistributor(episodes).report)


def test_the_network_takes_over_where_no_feature_fits(monkeypatch):
    def compute_rewards(observations, actions):
        return np.cos(2.5 * observations[:-1, 0])

    training, test = make_episodes(300, compute_rewards, 4)[0], make_episodes(50, compute_rewards, 4, seed=1)
    monkeypatch.setattr(fitting, "MAX_EVALUATION_COUNT", 0)
    assert compute_correlation(fit_redistributor(training), *test) < 0.6
    monkeypatch.setattr(fitting, "MAX_EVALUATION_COUNT", 30)
    assert compute_correlation(fit_redistributor(training), *test) > 0.9


@pytest.mark.parametrize("overlap", [0, 2, 5])
@pytest.mark.parametrize(("history", "history_kwargs"), [*HISTORIES, (RunningMax, {"width": 3})])
def test_labels_match_the_list_reference(history, history_kwargs, overlap):
    th.manual_seed(0)
    redistributor = RewardRedistributor(
        OBSERVATIONS, ACTIONS, history=history, history_kwargs=history_kwargs, overlap=overlap, device="cpu"
    )
    network, state = redistributor.history_model.network, redistributor.optimizer_state
    for parameter in network.parameters():
        parameter.data += 0.1 * th.randn_like(parameter)
    state.standardizer.limits[:] = 0
    state.network_scale, state.network_weight.value, state.transfer_weight.value = 3.0, 1.0, 0.7
    redistributor.uses_selection = False
    episode = make_episodes(1)[0][0]
    bounds, rewards = [0, 3, 4, 10, 12], np.array([0, -1, 5, 2, 0, 0, 0.5, 0, 0, 0, 0, -3])
    episode = Episode(episode.observations, episode.actions, rewards, True, np.isin(np.arange(1, 13), bounds))

    steps = list(th.tensor(np.c_[episode.observations[:-1], episode.actions / 2], dtype=th.float32))
    padded = [th.zeros(5)] * overlap + steps

    def evaluate(start, stop):
        return 3 * evaluate_history(network, padded[start : stop + overlap]).item()

    def evaluate_context(start):
        if start in (0, 12):
            return 0
        if network.stepwise:  # padding is no step
            return 3 * evaluate_history(network, steps[max(start - overlap, 0) : start]).item()
        return evaluate(start, start)

    expected = []
    for start, stop in pairwise(bounds):
        increments = np.diff([evaluate(start, t) for t in range(start, stop + 1)])
        prediction = increments.sum() + 0.7 * (evaluate_context(start) - evaluate_context(stop))
        expected += list(
            increments + (rewards[stop - 1] - prediction) / (stop - start) + [*rewards[start : stop - 1], 0]
        )
    assert redistributor.redistribute_rewards(episode) == pytest.approx(expected, abs=1e-4)
    assert sum(expected) == pytest.approx(rewards.sum())


@pytest.mark.parametrize(("history", "overlap"), [("singleton", 0), ("singleton", 3), ("gru", 0), ("pairwise", 2)])
def test_rewards_sum_to_the_episodes(history, overlap):
    redistributor = fit_redistributor(make_episodes(20)[0], history=history, overlap=overlap)
    redistributor.optimizer_state.network_weight.value = 0.5

    @settings(max_examples=25)
    @given(st.lists(st.sampled_from([0, 0, 0, 1.5, -2, 1e6]), min_size=1, max_size=30), st.booleans(), st.booleans())
    def check(rewards, terminated, is_marked):
        episode = make_episodes(1, length=len(rewards))[0][0]
        ends = np.arange(len(rewards)) % 4 == 1 if is_marked else None
        labels = redistributor.redistribute_rewards(
            Episode(episode.observations, episode.actions, rewards, terminated, ends)
        )
        assert labels.shape == (len(rewards),)
        assert labels.sum() == pytest.approx(sum(rewards), abs=1e-4, rel=1e-9)

    check()


@pytest.mark.parametrize("shift", [0, 3])
def test_overlap_returns_credit_to_the_steps_that_earned_it(shift, monkeypatch):
    monkeypatch.setattr(fitting, "MAX_EVALUATION_COUNT", 10)
    episodes, step_rewards = make_episodes(20, length=30)
    for episode, rewards in zip(episodes, step_rewards, strict=True):
        episode.rewards[4::5] = [part.sum() for part in np.split(rewards, np.arange(5, 30, 5) - shift)]
    assert compute_correlation(fit_redistributor(episodes, overlap=3), episodes, step_rewards) > 0.98
    assert (compute_correlation(fit_redistributor(episodes), episodes, step_rewards) < 0.7) == (shift > 0)


@pytest.mark.parametrize(("reward_scale", "observation_scales"), [(1e-6, 1), (1e6, 1), (1, [1e-6, 1e5, 3])])
def test_units_do_not_matter(reward_scale, observation_scales):
    def compute_labels(reward_scale, observation_scales):
        episodes = make_episodes(40, lambda x, a: compute_linear_rewards(x, a) + 2 * np.sin(2 * x[:-1, 2]))[0]
        episodes = [Episode(e.observations * observation_scales, e.actions, e.rewards * reward_scale) for e in episodes]
        redistributor = fit_redistributor(episodes)
        assert redistributor.optimizer_state.network_step_count > 0
        redistributor.optimizer_state.network_weight.value = 0.5
        return redistributor.redistribute_rewards(episodes[0]) / reward_scale

    assert compute_labels(reward_scale, observation_scales) == pytest.approx(compute_labels(1, 1), abs=0.01)


@pytest.mark.parametrize("offset", [0, 273])
def test_products_and_squares_at_any_origin(offset):
    episodes, expected = make_episodes(80, lambda x, a: x[:-1, 0] * a[:, 0] + x[:-1, 1] ** 2)
    episodes = [Episode(episode.observations + offset, episode.actions, episode.rewards) for episode in episodes]
    assert compute_correlation(fit_redistributor(episodes), episodes, expected) > 0.99


def test_the_selection_in_fit_sees_the_trained_network_and_a_second_fit_starts_anew(monkeypatch):
    monkeypatch.setattr(fitting, "MAX_EVALUATION_COUNT", 30)
    parts = [make_episodes(80, lambda x, a: x[:-1, 0] * x[:-1, 1], length, seed=length) for length in range(3, 7)]
    episodes, expected = ([item for part in parts for item in part[field]] for field in (0, 1))
    for number, episode in enumerate(episodes):
        episode.terminated = number % 3 > 0
    redistributor = fit_redistributor(episodes)
    for report in (redistributor.report, redistributor.fit(episodes)):
        assert report.redistributes
        assert report.holdout_r2 > 0.7 > 0.3 > report.last_step_holdout_r2
    assert compute_correlation(redistributor, episodes, expected) > 0.9


def test_a_space_that_does_not_start_at_zero():
    with pytest.raises(ValueError, match="start != 0"):
        RewardRedistributor(OBSERVATIONS, spaces.Discrete(3, start=1))


def test_an_outlier_stays_on_its_step_and_changes_no_other_episode():
    episodes, expected = make_episodes(40)
    episodes[7].rewards[-1] += 1e6
    redistributor = fit_redistributor(episodes)
    assert compute_correlation(redistributor, episodes[8:], expected[8:]) > 0.99
    errors = redistributor.redistribute_rewards(episodes[7]) - expected[7]
    assert np.abs(errors[:-1]).max() < expected[7].std()
    assert errors[-1] == pytest.approx(1e6, rel=1e-4)


@pytest.mark.parametrize("length_range", [(5, 40), (28, 32)])
def test_rare_losses_are_not_outliers(length_range):
    rng, episodes, scores = np.random.default_rng(0), [], []
    for length in rng.integers(*length_range, 400):
        observations, actions = rng.normal(size=(length + 1, 3)), rng.uniform(-2, 2, (length, 2))
        scores.append(actions[:, 0])
        outcome = np.sign(scores[-1].sum() + 1.5 * length**0.5)  # a win in nine episodes of ten
        episodes.append(Episode(observations, actions, [0] * (length - 1) + [outcome], terminated=True))
    redistributor = fit_redistributor(episodes)
    credit = np.concatenate([redistributor.redistribute_rewards(episode)[:-1] for episode in episodes])
    slope = np.polyfit(np.concatenate([score[:-1] for score in scores]), credit, 1)[0]
    expected = np.polyfit([score.sum() for score in scores], [episode.rewards[-1] for episode in episodes], 1)[0]
    assert slope == pytest.approx(expected, rel=0.3)


def test_a_feature_that_hardly_varied_does_not_extrapolate():
    episodes, _ = make_episodes(40, lambda x, a: x[1:, 1] ** 2)
    redistributor, episode = fit_redistributor(episodes), episodes[0]
    episode.observations[5, 1] = 1e4
    assert np.abs(redistributor.redistribute_rewards(episode)).max() < 30


def test_a_few_relevant_features_among_thousands():
    episodes, expected = make_episodes(110, size=500)
    redistributor = fit_redistributor(episodes[:100], spaces.Box(-np.inf, np.inf, (500,)))
    assert compute_correlation(redistributor, episodes[100:], expected[100:]) > 0.95


ACTION_SPACES = [spaces.Discrete(2), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2), spaces.Box(0, 1, (2, 2))]


@pytest.mark.parametrize(
    ("kind", "action_space"), [*zip(SignMatchEnv.SPACES, ACTION_SPACES * 2, strict=False)], ids=SignMatchEnv.SPACES
)
def test_every_space(kind, action_space):
    env, episodes, expected = SignMatchEnv(kind), [], []
    env.reset(seed=0)
    action_space.seed(0)
    for _ in range(40):
        observations, signs = zip(*((env.sample_observation(), env.sign) for _ in range(6)), strict=True)
        actions = [action_space.sample() for _ in range(5)]
        expected.append(np.array(signs[1:]) + 3 * np.reshape(actions, (5, -1))[:, 0] + 2)
        episodes.append(Episode(observations, actions, [0] * 4 + [expected[-1].sum()]))
    assert (
        compute_correlation(fit_redistributor(episodes, env.observation_space, action_space), episodes, expected) > 0.95
    )


def test_saving_and_loading(tmp_path):
    episodes = make_episodes(20, lambda x, a: np.sin(3 * x[1:, 0]))[0]
    redistributor = fit_redistributor(episodes, history=RunningMax, history_kwargs={"width": 3}, overlap=1)
    redistributor.optimizer_state.network_weight.value = 0.5
    redistributor.save(tmp_path / "redistributor")
    actual = RewardRedistributor.load(tmp_path / "redistributor").redistribute_rewards(episodes[0])
    assert actual.tolist() == redistributor.redistribute_rewards(episodes[0]).tolist()
    assert actual.std() > 0


def test_the_global_random_generators_are_not_used():
    before = np.random.get_state()[1].tolist(), np.random.get_state()[2], th.get_rng_state().tolist()
    fit_redistributor(make_episodes(10)[0])
    assert (np.random.get_state()[1].tolist(), np.random.get_state()[2], th.get_rng_state().tolist()) == before


def test_an_object_with_the_fields_of_minaris_episodes():
    episodes = make_episodes(20)[0]
    redistributor, episode = fit_redistributor(episodes), episodes[0]
    fields = {name: getattr(episode, name) for name in ("observations", "actions", "rewards")}
    logged = SimpleNamespace(**fields, terminations=np.zeros(12, bool), infos={"interval_end": np.arange(13) == 12})
    assert redistributor.redistribute_rewards(logged).tolist() == redistributor.redistribute_rewards(episode).tolist()


@pytest.mark.parametrize(
    ("observations", "actions", "rewards", "message"),
    [
        (np.zeros((2, 3)), np.zeros((2, 2)), [0, 1], "2 observations and 2 actions"),
        (np.zeros((3, 3)), np.zeros((2, 2)), [1], "1 rewards and 2 actions"),
        (np.zeros((3, 4)), np.zeros((2, 2)), [0, 1], r"Episode 0: observations must be numbers of shape \(3,\)"),
        (np.zeros((3, 3)), [["a", "b"]] * 2, [0, 1], "Episode 0: actions must be numbers"),
        ([[0, 0, 0], [0, np.nan, 0], [0, 0, 0]], np.zeros((2, 2)), [0, 1], "observations has .*nan.* at step 1"),
        (np.zeros((3, 3)), np.zeros((2, 2)), [0, np.inf], "rewards has inf at step 1"),
    ],
)
def test_bad_episodes(observations, actions, rewards, message):
    with pytest.raises(ValueError, match=message):
        fit_redistributor([Episode(observations, actions, rewards)])


def test_use_before_fit():
    with pytest.raises(ValueError, match=r"call fit\(episodes\) first"):
        RewardRedistributor(OBSERVATIONS, ACTIONS).redistribute_rewards(make_episodes(1)[0][0])


def test_the_regression_approaches_weighted_least_squares_on_plentiful_data():
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 30, 1000).astype(float)
    sums, roots = rng.normal(size=(1000, 4)) * lengths[:, None] ** 0.5, lengths**0.5
    rewards = sums @ [2, -1, 0.5, 0] + 3 * lengths + 0.5 * roots * rng.normal(size=1000)
    expected = np.linalg.lstsq(np.c_[sums, lengths] / roots[:, None], rewards / roots)[0]
    solution = solve_regression(sums, lengths, rewards)
    assert [*solution.weights, solution.intercept] == pytest.approx(expected, abs=0.04)
    assert solution.noise_std == pytest.approx(0.5, rel=0.2)


def test_the_reservoir_is_a_uniform_sample_and_forgets_in_the_end():
    rng, reservoir = np.random.RandomState(0), Reservoir(500, 1)
    for rows in np.array_split(np.arange(2000.0)[:, None], 7):
        reservoir.add(rows, rng)
    assert np.histogram(reservoir.rows, 4, (0, 2000))[0] == pytest.approx([125] * 4, abs=30)
    reservoir.add(np.full((40_000, 1), -1.0), rng)
    assert reservoir.rows.tolist() == [[-1]] * 500


def test_a_loaded_or_copied_reservoir_keeps_its_rows_and_shares_none():
    rng, rows = np.random.RandomState(0), np.arange(12.0).reshape(6, 2)
    original, loaded = Reservoir(5, 2), Reservoir(5, 2)
    original.add(rows[:2], rng)
    loaded.add(rows[4:], rng)
    loaded.load_state_dict(original.state_dict())
    for reservoir in (loaded, deepcopy(original)):
        reservoir.add(rows[2:5], rng)
        assert reservoir.rows.tolist() == rows[:5].tolist()
    assert original.rows.tolist() == rows[:2].tolist()


def test_variables_in_groups_of_rows_are_those_of_the_whole_batch(monkeypatch):
    space, rng = spaces.Box(-1, 1, (3,)), np.random.default_rng(0)
    features, lengths, terminated = TransitionFeatures(space, space), np.array([4, 6]), np.array([True, True])
    batch = IntervalBatch(*rng.normal(size=(3, 10, 3)), lengths * 0, lengths, np.ones(2), terminated, terminated)
    monkeypatch.setattr("sb3_delayed.redistribution.features.MAX_GROUP_SIZE", 3 * features.variable_count)
    groups = list(features.iterate_variables(batch, np.ones(3)))
    assert [group.shape[1] for group in groups] == [3, 3, 3, 1]
    assert np.array_equal(np.hstack(groups), features.compute_variables(batch, np.ones(3)))
    assert np.flatnonzero(np.hstack(groups)[1]).tolist() == [3, 9]
