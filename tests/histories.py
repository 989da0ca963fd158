"""Example steps, and a reference evaluation of every history network."""

import torch as th
from torch import nn

from sb3_delayed import HistoryNetwork

GAMMA, ENT_COEF, REG_COEF = 0.9, 0.3, 0.7
# Two environments: interval rewards, one of them zero, an immediate reward, termination, truncation, open intervals.
EVENTS = [
    [(0, None, False), (0, None, None)],
    [(-1, None, None), (2, None, None)],
    [(3, None, True), (1, None, None)],
    [(0, None, None), (0, None, None)],
    [(0, None, True), (0, "truncated", None)],
    [(0, None, None), (0, None, None)],
    [(0, None, None), (0, None, None)],
    [(0, None, None), (-2, "truncated", None)],
    [(0, None, None), (0, None, None)],
    [(4, "terminated", None), (0, None, None)],
    [(0, None, None), (0, None, None)],
]
HISTORIES = [("singleton", None), ("pairwise", None), ("pairwise", {"k": 3}), ("gru", None)]


class RunningMax(HistoryNetwork):
    def __init__(self, step_dim, width=4):
        super().__init__(step_dim)
        self.score = nn.Sequential(nn.Linear(step_dim, width), nn.Tanh(), nn.Linear(width, 1))

    def forward(self, steps):
        return self.score(steps).squeeze(2).cummax(dim=1).values


def evaluate_history(network, steps):
    """Return the network's value of one history, from its plain layers."""
    if not steps:
        return th.zeros(())
    if isinstance(network, RunningMax):
        return th.cat([network.score(step) for step in steps]).max()
    if hasattr(network, "cell"):
        state = None
        for step in steps:
            state = network.cell(network.embed(step), state)
        return network.head(state)[0]
    total = sum(network.terms[0](step)[0] for step in steps)
    for gap in range(1, len(network.terms)):
        total = total + sum(network.terms[gap](th.cat(pair))[0] for pair in zip(steps, steps[gap:], strict=False))
    return total


def encode_steps(serials):
    """Return H's inputs for these steps, after ``sin`` is applied to the buffer's arrays. None is padding."""
    return [th.zeros(2) if s is None else th.tensor([s, -s], dtype=th.float32).sin() for s in serials]
