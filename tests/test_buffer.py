"""The interval replay buffer, against a list-based reference and examples calculated by hand."""

import io
import tracemalloc
from collections import Counter
from copy import deepcopy

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from scipy.stats import chisquare
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.save_util import load_from_pkl, save_to_pkl

from sb3_delayed import IntervalReplayBuffer
from sb3_delayed.data.batches import TransitionBatch
from sb3_delayed.data.index import COLLECTED
from tests.reference import BufferPair, get_full_batch, get_stored_indices, read_returns, read_transitions

REWARD = st.sampled_from([0, 0, 0, 1, -2])
EVENT = st.tuples(
    REWARD,
    st.sampled_from([None] * 10 + ["terminated", "truncated"]),
    st.sampled_from([None] * 6 + [False, True]),
)
SOURCE = st.sampled_from(["collected", "added", "written"])


def read_entries(pair, overlap=0, n_steps=1):
    return dict(read_transitions(get_full_batch(pair.actual, overlap, n_steps), pair.expected))


def assert_matches_reference(pair, overlap=0, n_steps=1):
    buffer, reference = deepcopy(pair.actual), pair.expected  # reading would index the original's pending rows
    returns, transitions = reference.get_returns(n_steps), reference.get_transitions(overlap, n_steps)
    if not returns:
        with pytest.raises(ValueError, match="empty"):
            buffer.sample_intervals(4, overlap=overlap)
        return
    buffer.n_steps, buffer.gamma = n_steps, 0.9
    last_settled = max(
        len(reference.steps) - buffer.index.waiting_row_count * buffer.n_envs, min(returns) + buffer.n_envs - 1
    )
    sampled = read_returns(TransitionBatch.from_samples(buffer.sample(13), 0.9), reference)
    assert all(entry == returns[serial] and serial <= last_settled for serial, entry in sampled)

    sampled = read_transitions(buffer.sample_intervals(13, None, 0.9, n_steps, overlap), reference)
    assert len(sampled) == 13
    if transitions:
        assert dict(read_transitions(get_full_batch(buffer, overlap, n_steps), reference)) == transitions
    else:
        assert not buffer.index.has_history(get_stored_indices(buffer), overlap).any()
    if min(transitions, default=np.inf) <= last_settled:
        assert all(entry == transitions[serial] for serial, entry in sampled)
    elif (
        not transitions
    ):  # any step is sampled, with the part of its history that is stored, and none is a target for H
        for serial, entry in sampled:
            assert entry.items() >= (returns[serial] | {"interval": [], "interval_reward": 0}).items()
            assert set(entry["prefix"] + entry["next_prefix"]) <= {None, *returns}


def test_histories_match_a_table_calculated_by_hand():
    pair = BufferPair(row_count=10, n_envs=1)
    for event in [(0, None, False), (-1, None, None), (0, None, True), (0, None, None), (0, "truncated", None)]:
        pair.add([event])
    pair.add([(5, "terminated", None)])
    table = {s: (e["prefix"], e["next_prefix"], e["interval"], e["discount"]) for s, e in read_entries(pair).items()}
    assert table == {
        1: ([], [1], [1, 2, 3], 0.9),
        2: ([1], [1, 2], [1, 2, 3], 0.9),  # an immediate reward ends no interval
        3: ([1, 2], [], [1, 2, 3], 0.9),  # a marked reward of zero does
        4: ([], [4], [], 0.9),
        5: ([4], [4, 5], [], 0.9),  # truncated: it bootstraps with its history, and is no target for H
        6: ([], [], [6], 0),
    }


def test_overlap_is_padded_at_the_episode_start():
    entries = read_entries(BufferPair(10, 1).add_intervals([1, 3]), overlap=2)
    assert [entries[serial]["prefix"] for serial in (1, 2, 3)] == [[None, None], [None, 1], [None, 1, 2]]
    assert entries[4]["next_prefix"] == [3, 4]


def test_first_mark_turns_earlier_rewards_into_immediate_rewards():
    pair = BufferPair(10, 1)
    for event in [(-1, None, None), (-1, None, None), (9, None, True)]:
        pair.add([event])
    assert [entry["interval"] for entry in read_entries(pair).values()] == [[1, 2, 3]] * 3


def test_first_mark_leaves_an_unrelated_trajectory_unchanged():
    pair = BufferPair(10, 1)
    pair.add([(1, None, None)], "added")
    pair.add([(9, None, True)], "added", continues=False)
    assert {serial: entry["interval"] for serial, entry in read_entries(pair).items()} == {1: [1]}


@pytest.mark.parametrize("source", ["added", "written"])
def test_external_rows_do_not_interrupt_a_collected_interval(source):
    pair = BufferPair(10, 1)
    for reward, row_source in [(0, "collected"), (0, source), (3, "collected"), (4, source)]:
        pair.add([(reward, None, None)], row_source)
    intervals = {serial: entry["interval"] for serial, entry in read_entries(pair).items()}
    assert intervals == {1: [1, 3], 2: [2, 4], 3: [1, 3], 4: [2, 4]}


@pytest.mark.parametrize("is_indexed", [False, True])
def test_interval_truncated_under_optimize_memory_usage_is_not_fitted(is_indexed):
    pair = BufferPair(10, 1, optimize_memory_usage=True).add_intervals([2])
    pair.add([(0, None, None)])
    buffer = pair.actual
    if is_indexed:
        buffer.synchronize()
    buffer.truncate_last_trajectory()
    intervals = buffer.index.get_intervals(get_stored_indices(buffer))
    assert buffer.has_target(intervals, 0).tolist() == [True, True, False]


@settings(max_examples=150)
@given(st.data(), st.integers(1, 12), st.integers(1, 3), st.integers(0, 3), st.integers(1, 4))
def test_collected_steps_match_the_reference(data, row_count, n_envs, overlap, n_steps):
    pair = BufferPair(row_count, n_envs)
    for events in data.draw(st.lists(st.tuples(*[EVENT] * n_envs), min_size=5, max_size=40)):
        pair.add(events)
    assert_matches_reference(pair, overlap, n_steps)


class BufferMachine(RuleBasedStateMachine):
    @initialize(
        shape=st.tuples(st.integers(2, 9), st.integers(1, 3)),
        optimize_memory_usage=st.booleans(),
        overlap=st.integers(0, 2),
        n_steps=st.integers(1, 3),
    )
    def create_buffers(self, shape, optimize_memory_usage, overlap, n_steps):
        self.arguments, self.options = (*shape, optimize_memory_usage), (overlap, n_steps)
        self.pair = BufferPair(*self.arguments)

    @rule(
        rows=st.lists(st.tuples(EVENT, EVENT, EVENT), min_size=1, max_size=6),
        source=SOURCE,
        continues=st.sampled_from([True, True, False]),
    )
    def add_rows(self, rows, source, continues):
        for i, events in enumerate(rows):
            self.pair.add(events[: self.pair.actual.n_envs], source, continues or i > 0)

    @rule(data=st.data(), rows=st.lists(st.tuples(EVENT, EVENT, EVENT), min_size=1, max_size=6))
    def add_tagged_rows(self, data, rows):
        def draw_tags(env):
            tag = data.draw(st.sampled_from([None, "a", "a", "b", ("c", 1)]))
            issued = [key for key_env, key in self.pair.expected.tagged_steps if key_env == env]
            amounts = (
                st.dictionaries(st.sampled_from(issued), st.integers(-4, 4), max_size=2) if issued else st.just({})
            )
            return tag, data.draw(amounts)

        for events in rows:
            n_envs = self.pair.actual.n_envs
            self.pair.add(events[:n_envs], tags=[draw_tags(env) for env in range(n_envs)])

    @precondition(lambda self: self.pair.expected.tagged_steps)
    @rule(data=st.data(), amount=st.integers(-4, 4))
    def add_reward(self, data, amount):
        env, tag = data.draw(st.sampled_from(list(self.pair.expected.tagged_steps)))
        self.pair.actual.tag_ledger.add_reward(self.pair.actual, tag, amount, env)
        self.pair.expected.add_reward(env, tag, amount)

    @rule(source=SOURCE, reward=REWARD)
    def add_interval_longer_than_the_ring(self, source, reward):
        for value in [0] * self.pair.actual.buffer_size + [reward]:
            self.pair.add([(value, None, None)] * self.pair.actual.n_envs, source)

    @precondition(lambda self: self.pair.expected.steps)
    @rule(data=st.data(), reward=REWARD)
    def edit_reward(self, data, reward):
        reference = self.pair.expected
        self.pair.edit_reward(data.draw(st.integers(reference.oldest_serial, len(reference.steps))), reward)
        self.pair.actual.apply_reward_edits()

    @rule(has_unseen_start=st.booleans())
    def reset_environments(self, has_unseen_start):
        self.pair.actual.truncate_last_trajectory()
        self.pair.expected.truncate_trajectories()
        if has_unseen_start:
            self.pair.actual.index.break_stream(COLLECTED, unseen_start=True)
            for env in range(self.pair.actual.n_envs):
                self.pair.expected.start_trajectory("collected", env, has_unseen_start=True)

    @rule()
    def synchronize(self):
        self.pair.actual.synchronize()

    @precondition(lambda self: self.pair.actual.full)
    @rule()
    def reset_buffer(self):
        self.pair.actual.reset()
        self.pair.expected = BufferPair(*self.arguments).expected

    @rule()
    def save_and_load(self):
        file = io.BytesIO()
        save_to_pkl(file, self.pair.actual)
        file.seek(0)
        self.pair.actual = load_from_pkl(file)

    @invariant()
    def matches_reference(self):
        assert_matches_reference(self.pair, *self.options)
        assert self.pair.actual.tag_ledger.dropped_count == self.pair.expected.dropped_count


TestBufferMachine = BufferMachine.TestCase
TestBufferMachine.settings = settings(max_examples=60, stateful_step_count=25)


@pytest.mark.parametrize("n_envs", [1, 2])
@pytest.mark.parametrize("lengths", [[20] * 6 + [7], [30, 1, 1, 2, 70, 3, 5, 9, 17, 1], [95, 12]])
def test_every_valid_transition_is_equally_likely(lengths, n_envs):
    np.random.seed(0)
    pair = BufferPair(100, n_envs).add_intervals(lengths)
    pair.add([(0, None, None)] * n_envs)  # an open interval
    # Steps in one batch are dependent, so count one random row of each.
    counts = Counter(
        int(pair.actual.sample_intervals(16).observations[np.random.randint(16)]) for _ in range(2500 * n_envs)
    )
    assert set(counts) == set(pair.expected.get_transitions())
    assert chisquare(list(counts.values())).pvalue > 0.001


def test_samples_share_intervals_and_are_rarely_repeated():
    np.random.seed(0)
    delayed, dense = (BufferPair(10_000, 1).add_intervals([n] * (10_000 // n)).actual for n in (20, 1))
    batch = delayed.sample_intervals(128)
    assert len(batch.histories.actions) <= 22 * 20
    assert len(batch.observations.unique()) > 120
    assert len(dense.sample_intervals(128).observations.unique()) > 120


def test_mixed_lengths_are_padded_by_at_most_about_double():
    np.random.seed(0)
    pair = BufferPair(20_000, 1).add_intervals([3000, *[1] * 3000, *[10] * 300, *[200] * 15])
    for _ in range(20):
        histories = pair.actual.sample_intervals(128).histories
        assert len(histories.actions) < 4 * 3000  # padded to the longest, 128 histories would take 384,000 rows
        assert len(histories.shapes) <= 4


@pytest.mark.parametrize("n_envs", [1, 4])
def test_memory_is_at_most_32_bytes_a_transition_over_sb3(n_envs):
    box, sizes = spaces.Box(-1, 1, (3,)), []
    for cls in (ReplayBuffer, IntervalReplayBuffer):
        tracemalloc.start()
        buffer = cls(100_000, box, box, "cpu", n_envs=n_envs)
        sizes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
        del buffer
    assert 0 < sizes[1] - sizes[0] <= 32 * 100_000


@pytest.mark.parametrize("reward", [np.nan, np.inf])
def test_non_finite_reward_raises_and_stores_nothing(reward):
    pair = BufferPair(10, 2).add_intervals([3])
    with pytest.raises(ValueError, match=f"reward {reward}.*finite"):
        pair.add([(1, None, None), (reward, None, None)])
    assert_matches_reference(pair)


def test_extend_accepts_empty_infos():
    pair, copy = BufferPair(6, 1), BufferPair(6, 1).actual
    for reward in (0, 1, 0, 0, 0, 1):
        pair.add([(reward, None, None)], "added")
    source = pair.actual
    copy.extend(source.observations, source.next_observations, source.actions, source.rewards, source.dones, [[{}]] * 6)
    pair.actual = copy
    assert len(read_entries(pair)) == 6
    assert_matches_reference(pair)
