"""Policy iteration (Proposition 3.3)."""

from typing import NamedTuple

import numpy as np

from sb3_delayed.tabular.evaluation import expected_return, history_q, plain_q
from sb3_delayed.tabular.mdp import DelayedMDP, Policy
from sb3_delayed.validation import check_choice

# The fraction of random actions in the plain critic's data, without which untried actions would have no value.
EXPLORATION_RATE = 1e-6
# Action values count as equal if they differ by less than this fraction of the largest value.
RELATIVE_TOLERANCE = 1e-11


class IterationResult(NamedTuple):
    """
    The sequence of policies that policy iteration produced.

    :param policies: the first policy and each new one after it, of the shape (situations, actions)
    :param returns: their exact returns J
    :param converged: whether the last policy is a fixed point; if not, the iteration cycles
    """

    policies: list[np.ndarray]
    returns: list[float]
    converged: bool


def policy_iteration(
    mdp: DelayedMDP, policy: Policy = None, critic: str = "history", policy_class: str = "phase"
) -> IterationResult:
    """
    Alternate exact evaluation and greedy improvement until a policy repeats. Ties select the lowest action index.

    :param mdp: the MDP
    :param policy: the first policy: a table, a function of a situation, or None for the uniform policy
    :param critic: ``"history"`` for the paper's Q-function, or ``"plain"`` for Q(s, a) fitted to on-policy data
    :param policy_class: ``"phase"`` (Π_s) takes, in each state and phase, the best action after the first history in
        ``mdp.situations`` that leads there; ``"history"`` (Π_τ) takes the best action after each history
    """
    check_choice("critic", critic, ("history", "plain"))
    check_choice("policy_class", policy_class, ("phase", "history"))
    first_rows: dict[tuple, int] = {}
    representative_rows = [
        first_rows.setdefault(situation if policy_class == "history" else (situation.state, situation.phase), row)
        for row, situation in enumerate(mdp.situations)
    ]

    policies = [mdp.tabulate(policy)]
    while True:
        q = history_q(mdp, policies[-1]) if critic == "history" else _compute_on_policy_plain_q(mdp, policies[-1])
        greedy_policy = _make_greedy_policy(q[representative_rows])
        matches = [np.array_equal(greedy_policy, earlier) for earlier in policies]
        if any(matches):
            return IterationResult(policies, [expected_return(mdp, table) for table in policies], matches[-1])
        policies.append(greedy_policy)


def _compute_on_policy_plain_q(mdp: DelayedMDP, policy: np.ndarray) -> np.ndarray:
    """Compute the plain Q-function on epsilon-greedy data from ``policy``, with one row per situation."""
    behavior = (1 - EXPLORATION_RATE) * policy + EXPLORATION_RATE / mdp.n_actions
    return plain_q(mdp, policy, [behavior])[mdp.states]


def _make_greedy_policy(q: np.ndarray) -> np.ndarray:
    is_best = q >= q.max(1, keepdims=True) - RELATIVE_TOLERANCE * np.abs(q).max()
    return np.eye(q.shape[1])[is_best.argmax(1)]
