"""H as a whole: from observations and actions to a value for every history."""

from typing import Any

import torch as th
from torch import nn

from sb3_delayed.data.batches import Histories
from sb3_delayed.networks.encoder import StepEncoder
from sb3_delayed.networks.history import History, make_history


class HistoryModel(nn.Module):
    """
    A history network, and the encoder that feeds it.

    :param encoder: the encoder of steps
    :param history: the network's name or class
    :param history_kwargs: its options
    """

    optimizer: th.optim.Optimizer

    def __init__(self, encoder: StepEncoder, history: History, history_kwargs: dict[str, Any] | None) -> None:
        super().__init__()
        self.encoder = encoder
        self.network = make_history(history, encoder.step_dim, history_kwargs)

    def evaluate_prefixes(self, steps: th.Tensor) -> th.Tensor:
        """Return H of every prefix of encoded sequences, (sequences, time)."""
        values = self.network(steps)
        if values.shape != steps.shape[:2]:
            raise ValueError(
                f"{type(self.network).__name__}.forward() returned the shape {tuple(values.shape)}: "
                f"return H of every prefix, with the shape (sequences, time) = {tuple(steps.shape[:2])}."
            )
        return values

    def forward(self, histories: Histories) -> th.Tensor:
        """Return a column of values, for the ``*_index`` fields of ``histories`` to index."""
        return histories.scan(self.evaluate_prefixes, self.encoder(histories.observations, histories.actions))
