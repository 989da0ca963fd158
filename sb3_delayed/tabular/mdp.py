"""A finite delayed-reward MDP, unrolled into an ordinary MDP whose states carry the interval's history."""

import math
from collections.abc import Callable, Iterable, Iterator
from numbers import Real
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sb3_delayed.tabular.distributions import Lengths, check_distributions, make_end_probability, to_float_array
from sb3_delayed.validation import check_integer, check_non_negative

# (state, action) pairs, oldest first. None pads an overlap that starts before the episode.
Segment = tuple[tuple[int, int] | None, ...]

# Bounds the work on MDPs with few situations but many edges between them.
MAX_EDGES_PER_SITUATION = 100


class Situation(NamedTuple):
    """
    The Markov state of the unrolled MDP.

    :param history: the overlap, then the interval's steps before this one
    :param state: the current state
    :param phase: the number of steps taken in the current interval
    """

    history: Segment
    state: int
    phase: int


Policy = Callable[[Situation], ArrayLike] | ArrayLike | None


class DelayedMDP:
    """
    A delayed-reward MDP (Definitions 2.1 and B.1). Policies and Q-functions have a row for each of its ``situations``.

    :param transitions: p(s' | s, a), of the shape (states, actions, states); rows of terminal states are ignored
    :param initial: the distribution of the first state
    :param reward: an interval's expected reward, as a function of its segment: the overlap, then its own steps
    :param interval: a length, an inclusive ``(low, high)`` pair, a ``{length: probability}`` mapping, or None for
        intervals that last until the episode ends
    :param gamma: the discount factor, below 1
    :param terminal: the states that end the episode; entering one also ends the open interval
    :param overlap: the paper's c: how many steps before the interval the reward may depend on
    :param max_situations: the maximum number of situations; solving takes memory quadratic in that number
    """

    def __init__(
        self,
        transitions: ArrayLike,
        initial: ArrayLike,
        reward: Callable[[Segment], float],
        interval: Lengths,
        gamma: float = 0.99,
        terminal: Iterable[int] = (),
        overlap: int = 0,
        max_situations: int = 4000,
    ) -> None:
        table = to_float_array("transitions", transitions)
        if table.ndim != 3 or table.shape[0] != table.shape[2] or not table.size:
            raise ValueError(f"transitions must have shape (states, actions, states), got {table.shape}.")
        self.n_states, self.n_actions, _ = table.shape
        self.initial = check_distributions("initial", initial, (self.n_states,))
        self.terminal = self._check_terminal(terminal)
        table[self.terminal] = 1 / self.n_states
        self.transitions = check_distributions("transitions", table, table.shape)
        if not callable(reward):
            raise ValueError(f"reward must be a function of a segment, such as sum_form(table), got {reward!r}.")
        self.reward = reward
        self.interval = interval
        self._end_probability = make_end_probability(interval)
        self.gamma = check_non_negative("gamma", gamma)
        if self.gamma >= 1:
            raise ValueError(f"gamma must be < 1, got {gamma!r}.")
        self.overlap = check_integer("overlap", overlap, 0)
        self.max_situations = check_integer("max_situations", max_situations, 1)
        self._check_size(self.overlap, 0)
        self._enumerate_situations()

    def row(self, state: int, history: Iterable[tuple[int, int] | None] = ()) -> int:
        """
        Return the row index of a situation in policies and Q-functions.

        :param state: the current state
        :param history: the overlap, then the interval's earlier steps, as (state, action) tuples
        """
        history = tuple(history)
        situation = Situation(history, state, len(history) - self.overlap)
        if situation not in self._row_indices:
            raise ValueError(f"state={state!r} is unreachable after history={history!r}: see mdp.situations.")
        return self._row_indices[situation]

    def tabulate(self, policy: Policy) -> np.ndarray:
        """
        Convert a policy to a table of action probabilities, of shape (situations, actions).

        :param policy: such a table, a function from a situation to action probabilities, or None for the uniform policy
        """
        if policy is None:
            return np.full(self.rewards.shape, 1 / self.n_actions)
        if callable(policy):
            rows = [
                check_distributions(f"policy({situation})", policy(situation), (self.n_actions,))
                for situation in self.situations
            ]
            return np.array(rows)
        return check_distributions("policy", policy, self.rewards.shape)

    def _enumerate_situations(self) -> None:
        """Enumerate the reachable situations breadth first, with their edges and expected rewards."""
        initial_states = np.flatnonzero(self.initial).tolist()
        self.situations = [Situation((None,) * self.overlap, state, 0) for state in initial_states]
        self._row_indices = {situation: row for row, situation in enumerate(self.situations)}
        edges, rewarded_steps = [], []
        for row, situation in enumerate(self.situations):  # successors are appended during iteration
            for action in range(self.n_actions):
                segment = (*situation.history, (situation.state, action))
                next_states = self.transitions[situation.state, action]
                end_probability = self._end_probability(situation.phase + 1)
                if reward_probability := end_probability + (1 - end_probability) * next_states[self.terminal].sum():
                    rewarded_steps.append((row, action, segment, reward_probability))
                for successor, probability in self._iterate_successors(segment, next_states, end_probability):
                    target = self._row_indices.setdefault(successor, len(self.situations))
                    if target == len(self.situations):
                        self.situations.append(successor)
                    edges.append((row, action, target, probability))
                self._check_size(len(self.situations), len(edges))

        self.edges = np.array(edges, dtype=[("source", int), ("action", int), ("target", int), ("probability", float)])
        self.states = np.array([situation.state for situation in self.situations])
        self.initial_probabilities = np.pad(
            self.initial[initial_states], (0, len(self.situations) - len(initial_states))
        )
        # The reward function runs only after the size check has passed.
        self.interval_rewards = {segment: self._compute_interval_reward(segment) for _, _, segment, _ in rewarded_steps}
        self.rewards = np.zeros((len(self.situations), self.n_actions))
        for row, action, segment, reward_probability in rewarded_steps:
            self.rewards[row, action] = reward_probability * self.interval_rewards[segment]

    def _iterate_successors(
        self, segment: Segment, next_states: np.ndarray, end_probability: float
    ) -> Iterator[tuple[Situation, float]]:
        """Yield each situation that can follow the last step of ``segment``, with its probability."""
        length = len(segment) - self.overlap
        for state in np.flatnonzero(next_states * ~self.terminal).tolist():
            if end_probability < 1:
                yield Situation(segment, state, length), (1 - end_probability) * next_states[state]
            if end_probability > 0:
                yield Situation(segment[length:], state, 0), end_probability * next_states[state]

    def _compute_interval_reward(self, segment: Segment) -> float:
        value = self.reward(segment)
        if not isinstance(value, Real | np.bool_) or not math.isfinite(value):
            raise ValueError(f"reward({segment}) must return a finite number, got {value!r}.")
        return float(value)

    def _check_terminal(self, terminal: Iterable[int]) -> np.ndarray:
        """Validate the terminal states and return them as a boolean mask."""
        if not isinstance(terminal, Iterable):
            raise ValueError(f"terminal must be a list of states, got {terminal!r}.")
        mask = np.zeros(self.n_states, dtype=bool)
        for state in terminal:
            if check_integer(f"terminal={terminal!r}: the state", state, 0) >= self.n_states:
                raise ValueError(f"terminal states must be < {self.n_states}, got {terminal!r}.")
            if self.initial[state]:
                raise ValueError(f"terminal={terminal!r} contains an initial state: set initial[{state}] to 0.")
            mask[state] = True
        return mask

    def _check_size(self, n_situations: int, n_edges: int) -> None:
        if max(n_situations, n_edges / MAX_EDGES_PER_SITUATION) > self.max_situations:
            raise ValueError(
                f"{self.n_states} states and {self.n_actions} actions with interval={self.interval!r} and "
                f"overlap={self.overlap} are too many to enumerate within max_situations={self.max_situations}: "
                "shorten the interval or the overlap, use fewer states or actions, or raise max_situations."
            )
