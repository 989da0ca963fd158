"""The past-invariance condition (Definitions 2.3, B.2 and B.13)."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations, pairwise
from typing import NamedTuple

from sb3_delayed.tabular.mdp import DelayedMDP, Segment

# Rewards count as equal if they differ by less than this fraction of the largest reward.
RELATIVE_TOLERANCE = 1e-11

# Past -> continuation -> the reward of their concatenation.
SplitRewards = dict[Segment, dict[Segment, float]]


class Violation(NamedTuple):
    """
    Two pasts after which the same two continuations compare differently.

    :param pasts: two interval prefixes of equal length, including the overlap
    :param continuations: two suffixes of equal length, each feasible after both pasts
    :param gaps: after each past, the second continuation's reward minus the first's
    """

    pasts: tuple[Segment, Segment]
    continuations: tuple[Segment, Segment]
    gaps: tuple[float, float]


def past_invariance_violation(mdp: DelayedMDP, strong: bool = False) -> Violation | None:
    """
    Search the feasible complete segments for a counter-example to past-invariance.

    :param mdp: the MDP
    :param strong: whether all pasts must agree on the gaps between continuations, and not just on their order
    :return: a counter-example, or None if the condition holds
    """
    tolerance = RELATIVE_TOLERANCE * max(map(abs, mdp.interval_rewards.values()), default=0)
    for split_rewards in _iterate_splits(mdp):
        for past, other_past in _iterate_past_pairs(split_rewards):
            past_rewards, other_rewards = split_rewards[past], split_rewards[other_past]
            # Agreement on all adjacent pairs in one past's ranking is agreement on all pairs.
            ranking = sorted(
                (continuation for continuation in past_rewards if continuation in other_rewards),
                key=past_rewards.__getitem__,
            )
            for low, high in pairwise(ranking):
                gap, other_gap = past_rewards[high] - past_rewards[low], other_rewards[high] - other_rewards[low]
                same_order = (gap > tolerance) == (other_gap > tolerance) and other_gap >= -tolerance
                if not (abs(gap - other_gap) <= tolerance if strong else same_order):
                    return Violation((past, other_past), (low, high), (gap, other_gap))
    return None


def _iterate_splits(mdp: DelayedMDP) -> Iterator[SplitRewards]:
    """Yield the interval rewards for each segment length and each split index outside the overlap."""
    by_length = defaultdict(list)
    for segment in mdp.interval_rewards:
        by_length[len(segment)].append(segment)
    for length, segments in by_length.items():
        for split_index in range(max(mdp.overlap, 1), length):
            split_rewards: SplitRewards = defaultdict(dict)
            for segment in segments:
                split_rewards[segment[:split_index]][segment[split_index:]] = mdp.interval_rewards[segment]
            yield split_rewards


def _iterate_past_pairs(split_rewards: SplitRewards) -> Iterator[tuple[Segment, Segment]]:
    """Yield the pairs of pasts to compare. Pasts with the same continuations share one representative."""
    representatives: dict[frozenset[Segment], Segment] = {}
    for past, continuations in split_rewards.items():
        representative = representatives.setdefault(frozenset(continuations), past)
        if representative != past:
            yield representative, past
    yield from combinations(representatives.values(), 2)
