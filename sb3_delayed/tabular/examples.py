"""
Example MDPs from appendix B, and random MDPs. Where the paper gives a state one action, both actions are identical.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sb3_delayed.tabular.distributions import Lengths, to_float_array
from sb3_delayed.tabular.mdp import DelayedMDP, Segment
from sb3_delayed.validation import check_integer


def sum_form(step_rewards: ArrayLike) -> Callable[[Segment], float]:
    """
    Create a reward function that sums the per-step rewards of a segment, including its overlap.

    :param step_rewards: r(s, a), of the shape (states, actions)
    """
    table = to_float_array("step_rewards", step_rewards)

    def reward(segment: Segment) -> float:
        try:
            return sum(table[step] for step in segment if step is not None)
        except IndexError:
            raise ValueError(
                f"step_rewards must have shape (states, actions) and cover {segment}, got shape {table.shape}."
            ) from None

    return reward


def random_mdp(
    n_states: int = 3, n_actions: int = 2, interval: Lengths = (1, 3), seed: int | None = None, **kwargs: Any
) -> DelayedMDP:
    """
    Create a sum-form MDP with normally distributed per-step rewards and dense transition probabilities.

    :param n_states: the number of states
    :param n_actions: the number of actions
    :param interval: the interval lengths, as for :class:`DelayedMDP`
    :param seed: the seed of the transitions and rewards
    :param kwargs: further arguments of :class:`DelayedMDP`; they replace the random ones. Episodes start in state 0.
    """
    shape = check_integer("n_states", n_states, 1), check_integer("n_actions", n_actions, 1)
    rng = np.random.default_rng(seed)
    arguments: dict[str, Any] = {
        "transitions": rng.dirichlet(np.ones(n_states), shape),
        "initial": np.eye(n_states)[0],
        "reward": sum_form(rng.normal(size=shape)),
    }
    return DelayedMDP(interval=interval, **arguments | kwargs)


def xor_mdp(gamma: float = 0.99) -> DelayedMDP:
    """
    Create the first example of appendix B.4: start in state i (0 or 1), take action j in B (2), receive i XOR j.

    :param gamma: the discount factor
    """
    return _make_two_step_mdp([(2, 2), (2, 2), (3, 3)], [0, 1], lambda steps: steps[0][0] ^ steps[1][1], gamma)


def product_mdp(gamma: float = 0.99) -> DelayedMDP:
    """
    Create the second example of appendix B.4, which is past-invariant although the best action depends on the past.

    The initial state (0 or 1) sets a magnitude m of 0.1 or 10. In B (2), action 0 gives the reward m and ends the
    episode. Action 1 gives −m and leads to C (3), whose interval reward is 5.

    :param gamma: the discount factor
    """

    def reward(steps: Any) -> float:
        return 5 if steps[0][0] == 3 else (0.1, 10)[steps[0][0]] * (1, -1)[steps[1][1]]

    return _make_two_step_mdp([(2, 2), (2, 2), (4, 3), (4, 4)], [0, 1], reward, gamma)


def off_policy_bias_mdp(gamma: float = 0.99) -> DelayedMDP:
    """
    Create an instance of appendix B.5: action 1 has reward 1 in state 0, then action 0 has reward 0.5 in state 1.

    :param gamma: the discount factor
    """
    return _make_two_step_mdp([(1, 1), (2, 2)], [0], sum_form([(0, 1), (0.5, 0)]), gamma)


def fixed_point_bias_mdp(gamma: float = 0.99) -> DelayedMDP:
    """
    Create the MDP of appendix B.6, with A to D as states 0 to 3.

    A leads to C with reward 0.01 or to D with reward 1, and B leads to D with reward −1.

    :param gamma: the discount factor
    """
    reward = sum_form([(0.01, 1), (-1, -1), (0, 0), (0, 0)])
    return _make_two_step_mdp([(2, 3), (3, 3), (4, 4), (4, 4)], [0, 1], reward, gamma)


def _make_two_step_mdp(
    next_states: Sequence[tuple[int, int]], initial_states: list[int], reward: Callable[[Any], float], gamma: float
) -> DelayedMDP:
    """Create a deterministic MDP with uniform initial states, two-step intervals and an added terminal state."""
    terminal_state = len(next_states)
    one_hot = np.eye(terminal_state + 1)
    return DelayedMDP(
        one_hot[np.array([*next_states, (terminal_state, terminal_state)])],
        one_hot[initial_states].mean(0),
        reward,
        2,
        gamma,
        [terminal_state],
    )
