"""Exact solvers for small delayed-reward MDPs, and the paper's counter-examples."""

from sb3_delayed.tabular.evaluation import backup, expected_return, history_q, plain_q
from sb3_delayed.tabular.examples import (
    fixed_point_bias_mdp,
    off_policy_bias_mdp,
    product_mdp,
    random_mdp,
    sum_form,
    xor_mdp,
)
from sb3_delayed.tabular.invariance import Violation, past_invariance_violation
from sb3_delayed.tabular.iteration import IterationResult, policy_iteration
from sb3_delayed.tabular.mdp import DelayedMDP, Situation

__all__ = [
    "DelayedMDP",
    "IterationResult",
    "Situation",
    "Violation",
    "backup",
    "expected_return",
    "fixed_point_bias_mdp",
    "history_q",
    "off_policy_bias_mdp",
    "past_invariance_violation",
    "plain_q",
    "policy_iteration",
    "product_mdp",
    "random_mdp",
    "sum_form",
    "xor_mdp",
]
