"""Exact critics: the history Q-function, and the plain Q-function that it replaces."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from sb3_delayed.tabular.distributions import to_float_array
from sb3_delayed.tabular.mdp import DelayedMDP, Policy
from sb3_delayed.validation import check_integer


def history_q(mdp: DelayedMDP, policy: Policy = None) -> np.ndarray:
    """
    Compute the history Q-function (Eq. 3 and 10), of shape (situations, actions), by one linear solve.

    :param mdp: the MDP
    :param policy: a table, a function of a situation, or None for the uniform policy
    """
    table = mdp.tabulate(policy)
    source, action, target, probability = (mdp.edges[name] for name in ("source", "action", "target", "probability"))
    system = np.eye(len(table))
    discounted_probabilities = mdp.gamma * table[source, action] * probability
    np.subtract.at(system, (source, target), discounted_probabilities)
    return _compute_q_from_values(mdp, np.linalg.solve(system, (table * mdp.rewards).sum(1)))


def expected_return(mdp: DelayedMDP, policy: Policy = None) -> float:
    """
    Compute the objective J, with each interval reward discounted to the last step of its interval.

    :param mdp: the MDP
    :param policy: a table, a function of a situation, or None for the uniform policy
    """
    table = mdp.tabulate(policy)
    return float(mdp.initial_probabilities @ (table * history_q(mdp, table)).sum(1))


def backup(mdp: DelayedMDP, q: ArrayLike, policy: Policy = None) -> np.ndarray:
    """
    Compute the Q-table that minimizes the TD loss (Eq. 4 and 11) on any data that cover every situation and action.

    :param mdp: the MDP
    :param q: the target Q-function, of the shape (situations, actions)
    :param policy: the policy that selects the next action
    """
    q = to_float_array("q", q)
    if q.shape != mdp.rewards.shape:
        raise ValueError(f"q must have shape (situations, actions) = {mdp.rewards.shape}, got {q.shape}.")
    return _compute_q_from_values(mdp, (mdp.tabulate(policy) * q).sum(1))


def plain_q(
    mdp: DelayedMDP, policy: Policy = None, behaviours: Sequence[Policy] | None = None, horizon: int = 100
) -> np.ndarray:
    """
    Compute the fixed point of the standard TD loss (Eq. 1) on unlimited data, of shape (states, actions).

    Terminal and unreachable states have the value 0.

    :param mdp: the MDP
    :param policy: the policy that selects the next action
    :param behaviours: the behavior policies, which contribute equally many episodes; by default ``policy`` alone
    :param horizon: the number of steps after which those episodes are truncated
    """
    table = mdp.tabulate(policy)
    horizon = check_integer("horizon", horizon, 1)
    behaviours = [table] if behaviours is None else behaviours
    if not isinstance(behaviours, Sequence) or not behaviours:
        raise ValueError(f"behaviours must be a non-empty list of policies, got {behaviours!r}.")
    visits = np.sum([_compute_visit_counts(mdp, mdp.tabulate(behavior), horizon) for behavior in behaviours], axis=0)

    # Each (state, action) pair averages over the histories that precede it in the data.
    shape, size = (mdp.n_states, mdp.n_actions), mdp.n_states * mdp.n_actions
    pair_indices = np.arange(size).reshape(shape)[mdp.states]  # (situations, actions)
    totals = np.bincount(pair_indices.ravel(), visits.ravel(), size)[pair_indices]
    if not totals.all():
        row, action = np.argwhere(totals == 0)[0]
        raise ValueError(
            f"The data never take action {action} in state {mdp.states[row]}, so its value is undefined: "
            f"pass behaviours that try every action, or a longer horizon than {horizon}."
        )
    history_weights = visits / totals

    edges = mdp.edges
    edge_sources = edges["source"], edges["action"]
    weights = mdp.gamma * history_weights[edge_sources] * edges["probability"]
    system = np.eye(size)
    indices = pair_indices[edge_sources][:, None], pair_indices[edges["target"]]
    discounted_probabilities = weights[:, None] * table[edges["target"]]
    np.subtract.at(system, indices, discounted_probabilities)
    rewards = np.bincount(pair_indices.ravel(), (history_weights * mdp.rewards).ravel(), size)
    return np.linalg.solve(system, rewards).reshape(shape)


def _compute_q_from_values(mdp: DelayedMDP, values: np.ndarray) -> np.ndarray:
    """Return the expected reward plus the discounted value of the next situation, for each situation and action."""
    edges, q = mdp.edges, mdp.rewards.copy()
    indices = edges["source"], edges["action"]
    discounted_values = mdp.gamma * edges["probability"] * values[edges["target"]]
    np.add.at(q, indices, discounted_values)
    return q


def _compute_visit_counts(mdp: DelayedMDP, policy: np.ndarray, horizon: int) -> np.ndarray:
    """Return the expected count of each (situation, action) pair in an episode of at most ``horizon`` steps."""
    edges = mdp.edges
    edge_probabilities = policy[edges["source"], edges["action"]] * edges["probability"]
    occupancy, total_occupancy = mdp.initial_probabilities, np.zeros(len(policy))
    for _ in range(horizon):
        total_occupancy += occupancy
        occupancy = np.bincount(edges["target"], occupancy[edges["source"]] * edge_probabilities, len(policy))
    return total_occupancy[:, None] * policy
