"""The exact solvers against independent references, and the paper's theory against the solvers."""

import doctest
import random
import re
import time
from collections import defaultdict
from functools import cache
from itertools import combinations, pairwise, product
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

from sb3_delayed.tabular import (
    DelayedMDP,
    backup,
    expected_return,
    fixed_point_bias_mdp,
    history_q,
    off_policy_bias_mdp,
    past_invariance_violation,
    plain_q,
    policy_iteration,
    product_mdp,
    random_mdp,
    sum_form,
    xor_mdp,
)

parametrize_seed = pytest.mark.parametrize("seed", range(4))
parametrize_overlap = pytest.mark.parametrize("overlap", [0, 1, 2])
LENGTHS = {1: 0.3, 3: 0.7}


def make_arbitrary_reward(seed):
    """Create a reward function with an independent random value for each segment."""
    return cache(lambda segment: random.Random(f"{seed}{segment}").uniform(-1, 1))


def make_weighted_reward(seed):
    """Create a strongly past-invariant sum whose terms depend on the step index and the segment length."""
    term = make_arbitrary_reward(seed)
    return lambda segment: sum(term((len(segment), i, step)) for i, step in enumerate(segment))


def make_general_mdp(seed, overlap):
    """Create an MDP with random interval lengths, a terminal state and an unstructured reward."""
    return random_mdp(3, 2, LENGTHS, seed, reward=make_arbitrary_reward(seed), overlap=overlap, terminal=[2], gamma=0.6)


def make_strongly_invariant_mdp(seed, overlap):
    return random_mdp(2, 2, (2, 3), seed, reward=make_weighted_reward(seed), overlap=overlap, gamma=0.9)


def make_history_policy(mdp, seed):
    return np.random.default_rng(seed).dirichlet([3] * mdp.n_actions, len(mdp.situations))


def make_phase_policy(mdp, seed):
    table = np.random.default_rng(seed).dirichlet([1] * mdp.n_actions, (3, mdp.n_states))
    return lambda situation: table[situation.phase, situation.state]


def is_action_order_history_independent(mdp, policy=None):
    """Check Fact 3.2 for two actions."""
    signs = defaultdict(set)
    for situation, (first, second) in zip(mdp.situations, history_q(mdp, policy), strict=True):
        signs[situation.state, situation.phase].add(np.sign(round(first - second, 9)))
    return all(len(group_signs) == 1 for group_signs in signs.values())


def compute_reference_return(mdp, policy, depth=45):
    """Compute J by recursion over a long horizon. Unlike the solver, branch on the length at each interval start."""

    @cache
    def compute_interval_value(past, state, depth):
        return sum(
            probability * compute_step_value(past, state, length, depth) for length, probability in mdp.interval.items()
        )

    @cache
    def compute_step_value(past, state, remaining_steps, depth):
        total = 0.0
        for action, next_state in product(range(mdp.n_actions), range(mdp.n_states)) if depth else ():
            steps = (*past, (state, action))
            if mdp.terminal[next_state]:
                value = mdp.reward(steps)
            elif remaining_steps == 1:
                overlap_steps = steps[-mdp.overlap :] if mdp.overlap else ()
                value = mdp.reward(steps) + mdp.gamma * compute_interval_value(overlap_steps, next_state, depth - 1)
            else:
                value = mdp.gamma * compute_step_value(steps, next_state, remaining_steps - 1, depth - 1)
            total += policy[mdp.row(state, past), action] * mdp.transitions[state, action, next_state] * value
        return total

    return compute_interval_value((None,) * mdp.overlap, 0, depth)


def sample_transitions(mdp, behavior, episodes, horizon=100):
    """Yield sampled (row, action, reward, next row or None) transitions."""
    rng = random.Random(0)

    def sample_index(weights):
        return rng.choices(range(len(weights)), weights)[0]

    behavior, transitions = behavior.tolist(), mdp.transitions.tolist()
    for _ in range(episodes):
        past, state, remaining_steps = (None,) * mdp.overlap, 0, 0
        for _ in range(horizon):
            remaining_steps = remaining_steps or rng.choices(list(mdp.interval), mdp.interval.values())[0]
            row = mdp.row(state, past)
            action = sample_index(behavior[row])
            past, state, remaining_steps = (
                (*past, (state, action)),
                sample_index(transitions[state][action]),
                remaining_steps - 1,
            )
            reward = mdp.reward(past) if mdp.terminal[state] or not remaining_steps else 0.0
            if mdp.terminal[state]:
                yield row, action, reward, None
                break
            if not remaining_steps:
                past = past[-mdp.overlap :] if mdp.overlap else ()
            yield row, action, reward, mdp.row(state, past)


def assert_mean(samples, expected):
    assert np.mean(samples) == approx(expected, abs=4.5 * np.std(samples) / len(samples) ** 0.5 + 1e-9)


# Evaluation


@pytest.mark.parametrize(
    "interval, overlap, expected",
    [
        (1, 0, 2),
        (2, 0, 2 * 0.5 / (1 - 0.25)),
        (2, 1, 2 * 0.5 + 3 * 0.125 / (1 - 0.25)),  # the first overlap is padding
        ((1, 2), 0, 1 / (1 - 0.375)),  # J = (1 + γJ) / 2 + (2γ + γ²J) / 2
        ({1: 0.5, 2: 0.5, 9: 0.0}, 0, 1 / (1 - 0.375)),
    ],
)
def test_return_of_a_constant_step_reward(interval, overlap, expected):
    mdp = DelayedMDP([[[1]]], [1], sum_form([[1]]), interval, gamma=0.5, overlap=overlap)
    assert expected_return(mdp) == approx(expected)


@pytest.mark.parametrize("interval, expected", [(1, 3 + 0.5 * 4), (2, 3.5), (10**9, 3.5), (None, 3.5)])
def test_termination_ends_the_open_interval(interval, expected):
    chain = np.eye(3, k=1)[:, None]
    mdp = DelayedMDP(chain, [1, 0, 0], sum_form([[3], [4]]), interval, gamma=0.5, terminal=[2])
    assert expected_return(mdp) == approx(expected)


def test_episodes_of_one_step():
    mdp = DelayedMDP([[[0, 1]] * 2] * 2, [1, 0], sum_form([[1, 3]]), 5, terminal=[1])
    assert policy_iteration(mdp).returns == policy_iteration(mdp, critic="plain").returns == [2, 3]


@parametrize_overlap
def test_return_matches_naive_recursion(overlap):
    mdp = make_general_mdp(overlap, overlap)
    policy = make_history_policy(mdp, 0)
    assert expected_return(mdp, policy) == approx(compute_reference_return(mdp, policy), abs=1e-8)


def test_plain_q_zeroes_the_mean_td_error_of_sampled_data():
    mdp = make_general_mdp(0, 1)
    policy, *behaviours = (mdp.tabulate(make_phase_policy(mdp, seed)) for seed in range(3))
    q = plain_q(mdp, policy, behaviours, horizon=4)
    values = (policy * q[mdp.states]).sum(1)
    targets = defaultdict(list)
    for behavior in behaviours:
        for row, action, reward, next_row in sample_transitions(mdp, behavior, 5000, horizon=4):
            targets[mdp.states[row], action].append(reward + (next_row is not None and mdp.gamma * values[next_row]))
    assert len(targets) == 4
    for pair, samples in targets.items():
        assert_mean(samples, q[pair])


def test_both_critics_agree_without_delay():
    mdp = random_mdp(interval=1, seed=0)
    assert plain_q(mdp)[mdp.states] == approx(history_q(mdp))


# Section 3.1


@parametrize_seed
@parametrize_overlap
def test_fact_3_1_backups_contract_to_the_history_q_function(seed, overlap):
    mdp = make_general_mdp(seed, overlap)
    policy = make_history_policy(mdp, seed)
    exact = history_q(mdp, policy)
    assert np.allclose(backup(mdp, exact, policy), exact, rtol=0, atol=1e-12)
    q = np.random.default_rng(seed).normal(0, 10, exact.shape)
    error = np.abs(q - exact).max()
    for _ in range(20):
        q, error = backup(mdp, q, policy), mdp.gamma * error
        assert np.abs(q - exact).max() <= error


@pytest.mark.parametrize("overlap", [0, 1])
def test_fact_3_1_holds_on_sampled_off_policy_data(overlap):
    mdp = make_general_mdp(1, overlap)
    policy = make_history_policy(mdp, 0)
    q = history_q(mdp, policy)
    values = (policy * q).sum(1)
    targets = defaultdict(list)
    for row, action, reward, next_row in sample_transitions(mdp, make_history_policy(mdp, 1), 60_000):
        targets[row, action].append(reward + (next_row is not None and mdp.gamma * values[next_row]))
    # The targets are skewed, so only a large sample has a normally distributed mean.
    frequent = {key: samples for key, samples in targets.items() if len(samples) >= 500}
    assert len(frequent) >= 10
    for key, samples in frequent.items():
        assert_mean(samples, q[key])


@parametrize_seed
@parametrize_overlap
def test_fact_3_2_and_proposition_3_3_under_strong_past_invariance(seed, overlap):
    mdp = make_strongly_invariant_mdp(seed, overlap)
    assert past_invariance_violation(mdp, strong=True) is None
    result = policy_iteration(mdp, make_phase_policy(mdp, seed))
    assert result.converged
    assert all(is_action_order_history_independent(mdp, policy) for policy in result.policies)
    for previous_q, next_q in pairwise(history_q(mdp, policy) for policy in result.policies):
        assert (next_q >= previous_q - 1e-9).all()
    assert np.diff(result.returns).min() >= -1e-9
    # Fact B.14: seeing the history gains nothing.
    assert result.returns[-1] == approx(policy_iteration(mdp, policy_class="history").returns[-1])


@parametrize_seed
def test_policy_iteration_finds_the_best_of_all_deterministic_policies(seed):
    mdp = random_mdp(2, 2, 2, seed)
    tables = np.eye(2)[list(product(range(2), repeat=4))].reshape(-1, 2, 2, 2)
    best = max(
        expected_return(mdp, lambda situation, table=table: table[situation.phase, situation.state]) for table in tables
    )
    assert policy_iteration(mdp).returns[-1] == approx(best)


# Where section 3.1 needs more than the paper assumes


def test_stochastic_transition_breaks_order_invariance():
    # One interval: start in 0 or 1, then choose in 2 between a certain 2 (state 3) and equally likely 0 or 3.
    transitions = np.zeros((7, 2, 7))
    transitions[:2, :, 2] = transitions[2, 0, 3] = transitions[3:, :, 6] = 1
    transitions[2, 1, 4:6] = 0.5

    def reward(steps):
        return {3: 2, 4: 0, 5: 3}[steps[2][0]] ** (1, 2)[steps[0][0]]

    mdp = DelayedMDP(transitions, [0.5, 0.5, 0, 0, 0, 0, 0], reward, 3, gamma=0.5, terminal=[6])
    assert past_invariance_violation(mdp) is None
    q = history_q(mdp) / mdp.gamma
    assert q[mdp.row(2, [(0, 0)])] == approx([2, 1.5])
    assert q[mdp.row(2, [(1, 0)])] == approx([4, 4.5])


def test_later_interval_breaks_order_invariance():
    mdp = product_mdp(gamma=0.8)
    assert past_invariance_violation(mdp) is None
    assert past_invariance_violation(mdp, strong=True) is not None
    q = history_q(mdp)
    assert q[mdp.row(2, [(0, 0)])] == approx([0.1, -0.1 + 4])
    assert q[mdp.row(2, [(1, 0)])] == approx([10, -10 + 4])
    # Proposition 3.3 fails too: the greedy step moves away from the best policy of its class.
    assert policy_iteration(mdp, lambda situation: [1, 0]).returns == approx([0.8 * 5.05, 0.8 * -1.05])
    assert policy_iteration(mdp, policy_class="history").returns[-1] == approx(0.8 * (3.9 + 10) / 2)


def test_strong_invariance_does_not_constrain_the_overlap():
    def reward(steps):
        return 0 if steps[0] is None else steps[0][1] ^ steps[1][1]

    mdp = DelayedMDP([[[1], [1]]], [1], reward, 2, gamma=0.5, overlap=2)
    assert past_invariance_violation(mdp, strong=True) is None
    q = history_q(mdp)
    assert np.diff(q[mdp.row(0, [None, None, (0, 0)])]) == approx(0.25)
    assert np.diff(q[mdp.row(0, [None, None, (0, 1)])]) == approx(-0.25)


def test_sum_depends_on_the_past_when_actions_affect_termination():
    # After a reward of 1 or −1, action 0 in state 1 ends the episode at once, and action 1 a step later.
    transitions = np.eye(4)[[[1, 1], [3, 2], [3, 3], [3, 3]]]
    mdp = DelayedMDP(transitions, [1, 0, 0, 0], sum_form([[1, -1], [0, 0], [0, 0]]), 3, gamma=0.5, terminal=[3])
    assert past_invariance_violation(mdp, strong=True) is None
    q = history_q(mdp)
    assert q[mdp.row(1, [(0, 0)])] == approx([1, 0.5])
    assert q[mdp.row(1, [(0, 1)])] == approx([-1, -0.5])


def test_a_cycle_is_reported():
    results = (policy_iteration(random_mdp(2, 2, 2, seed, reward=make_arbitrary_reward(seed))) for seed in range(100))
    assert any(not result.converged for result in results)


# Appendix B


def test_xor_needs_the_history():
    mdp = xor_mdp(gamma=0.9)
    assert past_invariance_violation(mdp).gaps == (1, -1)
    assert not is_action_order_history_independent(mdp)
    for seed in range(4):
        assert expected_return(mdp, make_phase_policy(mdp, seed)) == approx(0.45)
    assert policy_iteration(mdp).returns[-1] == approx(0.45)
    assert policy_iteration(mdp, policy_class="history").returns[-1] == approx(0.9)


def test_off_policy_bias():
    mdp = off_policy_bias_mdp()
    behaviours = [lambda situation: [0.9, 0.1], lambda situation: [0.1, 0.9]]
    for behavior in behaviours:
        assert np.diff(plain_q(mdp, behaviours=[behavior])[1]) == approx(-0.5)
    # Eq. 16: in the mixed buffer, action 1 follows the reward of 1 with probability 0.9² + 0.1², and so looks better.
    assert plain_q(mdp, behaviours=behaviours)[1] == approx([0.18 + 0.5, 0.82])
    for first_action in range(2):
        assert history_q(mdp)[mdp.row(1, [(0, first_action)])] == approx([first_action + 0.5, first_action])


@pytest.mark.parametrize("gamma", [0.1, 0.99])
@pytest.mark.parametrize("p", [0, 0.3, 1])
def test_fixed_point_bias(gamma, p):
    mdp = fixed_point_bias_mdp(gamma)
    plain, history = (policy_iteration(mdp, lambda situation: [1 - p, p], critic) for critic in ("plain", "history"))
    assert plain.converged and history.converged
    assert plain.returns[-1] == approx(-0.495 * gamma)
    assert history.returns[1] == history.returns[-1] == approx(0)


def test_fixed_point_of_the_plain_critic():
    q = plain_q(fixed_point_bias_mdp(0.9), lambda situation: [0.7, 0.3])
    assert q[0] == approx([0.9 * 0.01, 0.9 * (0.3 - 1) / (0.3 + 1)])


# The past-invariance check


def is_invariant_by_definition(mdp, strong):
    """Check the definition on every quadruple of segments."""
    rewards = mdp.interval_rewards
    for segment_a, segment_b in combinations(rewards, 2):
        for split_index in range(mdp.overlap, len(segment_a)) if len(segment_a) == len(segment_b) else ():
            segment_ab, segment_ba = (
                segment_a[:split_index] + segment_b[split_index:],
                segment_b[:split_index] + segment_a[split_index:],
            )
            if segment_ab in rewards and segment_ba in rewards:
                first, second = rewards[segment_a] - rewards[segment_ab], rewards[segment_ba] - rewards[segment_b]
                if first != second if strong else np.sign(first) != np.sign(second):
                    return False
    return True


@pytest.mark.parametrize("strong", [False, True])
def test_check_matches_the_definition(strong):
    outcomes = set()
    for seed in range(60):
        rng = np.random.default_rng(seed)
        support = np.maximum(np.eye(3)[rng.integers(3, size=(3, 2))], rng.random((3, 2, 3)) < 0.2)
        total = sum_form(rng.integers(-3, 4, (3, 2)))
        arguments = {"transitions": support / support.sum(-1, keepdims=True), "overlap": seed % 2}
        # A sum or its cube, sometimes with a single segment's reward perturbed.
        segments = list(random_mdp(interval=2, seed=0, **arguments).interval_rewards)
        table = {segment: total(segment) ** (3 if seed % 5 == 0 else 1) for segment in segments}
        table[segments[rng.integers(len(segments))]] += rng.choice([0, 0.5, -4])
        mdp = random_mdp(interval=2, reward=table.get, **arguments)
        violation = past_invariance_violation(mdp, strong)
        assert (violation is None) == is_invariant_by_definition(mdp, strong)
        if violation:
            low, high = violation.continuations
            assert violation.gaps == tuple(table[past + high] - table[past + low] for past in violation.pasts)
        outcomes.add(violation is None)
    assert outcomes == {False, True}


def test_a_maximum_is_not_past_invariant():
    mdp = DelayedMDP([[[1], [1]]], [1], lambda steps: max(action for _, action in steps), 2)
    assert past_invariance_violation(mdp).gaps == (1, 0)


# Invalid input


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"transitions": np.eye(3)}, "shape (states, actions, states), got (3, 3)"),
        (
            {"transitions": np.ones((3, 2, 3))},
            "transitions[0, 0] must be non-negative and sum to 1, got [1.0, 1.0, 1.0]",
        ),
        ({"transitions": [[1], [1, 2]]}, "transitions must be a rectangular array of numbers, got [[1], [1, 2]]"),
        ({"initial": [2, -1, 0]}, "initial must be non-negative and sum to 1, got [2.0, -1.0, 0.0]"),
        ({"initial": [np.nan, 1, 0]}, "initial must be non-negative and sum to 1, got [nan, 1.0, 0.0]"),
        ({"initial": [1]}, "initial must have shape (3,), got (1,)"),
        ({"reward": 3}, "reward must be a function of a segment, such as sum_form(table), got 3"),
        ({"reward": lambda steps: np.nan}, "must return a finite number, got nan"),
        ({"reward": lambda steps: None}, "must return a finite number, got None"),
        ({"reward": sum_form([1, 2])}, "got shape (2,)"),
        ({"interval": 0}, "interval must be an integer >= 1, got 0"),
        ({"interval": (3, 2)}, "low <= high, got (3, 2)"),
        ({"interval": {0: 1}}, "interval={0: 1}"),
        ({"interval": {2: 0.5}}, "sum to 1, got [0.5]"),
        ({"interval": lambda rng: 2}, "pass a {length: probability} mapping"),
        ({"gamma": 1}, "gamma must be < 1, got 1"),
        ({"overlap": -1}, "overlap must be an integer >= 0, got -1"),
        ({"terminal": 2}, "terminal must be a list of states, got 2"),
        ({"terminal": [3]}, "terminal states must be < 3, got [3]"),
        ({"terminal": [0]}, "set initial[0] to 0"),
    ],
)
def test_invalid_mdp_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        random_mdp(seed=0, **arguments)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda mdp: history_q(mdp, [0.5, 0.5]), "policy must have shape (6, 2), got (2,)"),
        (lambda mdp: history_q(mdp, lambda situation: [1, 1]), "state=0, phase=0)) must be non-negative and sum to 1"),
        (lambda mdp: backup(mdp, [0, 0]), "q must have shape (situations, actions) = (6, 2), got (2,)"),
        (lambda mdp: plain_q(mdp, lambda situation: [1, 0]), "never take action 1 in state 0"),
        (lambda mdp: plain_q(mdp, behaviours=[]), "behaviours must be a non-empty list of policies, got []"),
        (lambda mdp: plain_q(mdp, horizon=0), "horizon must be an integer >= 1, got 0"),
        (lambda mdp: policy_iteration(mdp, critic="hc"), "unknown critic 'hc'"),
        (lambda mdp: policy_iteration(mdp, policy_class="state"), "unknown policy_class 'state'"),
        (lambda mdp: mdp.row(2), "state=2 is unreachable after history=()"),
    ],
)
def test_invalid_solver_arguments_raise(call, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        call(xor_mdp())


@pytest.mark.parametrize(
    "arguments",
    [
        {"interval": 20},
        {"interval": (1, 10**12)},
        {"interval": None},
        {"overlap": 10**12},
        {"n_states": 1, "n_actions": 1, "interval": None, "max_situations": 500},
        {"n_states": 200, "interval": 1, "max_situations": 200},
    ],
)
def test_oversized_mdp_raises_quickly(arguments):
    start_time = time.process_time()
    with pytest.raises(ValueError, match=r"too many to enumerate.*raise max_situations"):
        random_mdp(seed=0, **arguments)
    assert time.process_time() - start_time < 2


def test_documentation_examples_pass():
    result = doctest.testfile(str(Path(__file__).parents[1] / "docs" / "tabular.md"), module_relative=False)
    assert result.attempted and not result.failed
