"""RUDDER's model: an LSTM that predicts an interval's reward at each of its steps."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch as th
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from sb3_delayed.data.layout import group_by_length
from sb3_delayed.networks.moments import RunningMoments


def compute_prediction_loss(
    predictions: th.Tensor, rewards: th.Tensor, lengths: th.Tensor, aux_coef: float
) -> th.Tensor:
    """
    Return each interval's loss: its last step's squared error, plus ``aux_coef`` times the mean over all its steps.

    :param predictions: ``(intervals, time)``, padded at the end
    :param rewards: ``(intervals,)``
    :param lengths: ``(intervals,)``
    :param aux_coef: the weight of the second term
    """
    errors = (predictions - rewards[:, None]).square()
    is_step = th.arange(errors.shape[1], device=errors.device) < lengths[:, None]
    return errors.gather(1, lengths[:, None] - 1)[:, 0] + aux_coef * (errors * is_step).sum(1) / lengths


class ReturnPredictor(nn.Module):
    """
    An interval is a ``(time, features)`` tensor whose rows are the state, its change and the action.

    :param state_size: the length of a flattened observation
    :param action_size: the length of a flattened action
    :param hidden_size: the number of LSTM cells
    :param use_states: read every row's state; otherwise only the first, which the differences do not determine
    """

    def __init__(self, state_size: int, action_size: int, hidden_size: int, use_states: bool) -> None:
        super().__init__()
        self.state_size = state_size
        self.use_states = use_states
        self.step_moments = RunningMoments(2 * state_size + action_size)
        self.reward_moments = RunningMoments(1)
        self.lstm = nn.LSTM(2 * state_size + action_size, hidden_size, batch_first=True)
        self.head = nn.Linear(hidden_size, 1)
        with th.no_grad():
            # Open the forget gates and close the input gates, and start every prediction at the mean.
            self.lstm.get_parameter("bias_ih_l0")[hidden_size : 2 * hidden_size] = th.linspace(1, 7, hidden_size)
            self.lstm.get_parameter("bias_ih_l0")[:hidden_size] = -th.linspace(1, 4, hidden_size)
            self.head.weight.zero_()
            self.head.bias.zero_()

    def forward(self, steps: th.Tensor) -> th.Tensor:
        """Return standardized predictions, ``(intervals, time)``, for steps ``(intervals, time, features)``."""
        inputs = self.step_moments(steps).clamp(-10, 10)
        if not self.use_states:
            inputs[:, 1:, : self.state_size] = 0
        return self.head(self.lstm(inputs)[0])[..., 0]

    def compute_loss(self, intervals: Sequence[th.Tensor], rewards: th.Tensor, aux_coef: float) -> th.Tensor:
        """Return the mean of ``compute_prediction_loss`` over ``intervals``, in units of the rewards' variance."""
        targets = self.reward_moments(rewards)
        lengths = th.tensor([len(steps) for steps in intervals], device=rewards.device)
        losses = [
            compute_prediction_loss(self(steps), targets[group], lengths[group], aux_coef)
            for group, steps in _pad_groups(intervals)
        ]
        return th.cat(losses).mean()

    @th.no_grad()
    def predict(self, intervals: Sequence[th.Tensor]) -> list[th.Tensor]:
        """Return each interval's predicted reward after each of its steps, in the environment's units."""
        rows: dict[int, th.Tensor] = {}
        for group, steps in _pad_groups(intervals):
            rows.update(zip(group, self(steps) * self.reward_moments.std + self.reward_moments.mean, strict=True))
        return [rows[index][: len(steps)] for index, steps in enumerate(intervals)]


def _pad_groups(intervals: Sequence[th.Tensor]) -> Iterator[tuple[list[int], th.Tensor]]:
    """Yield the indices and the padded steps of each group of intervals of similar length."""
    for group in group_by_length(np.array([len(steps) for steps in intervals])):
        yield group.tolist(), pad_sequence([intervals[index] for index in group], batch_first=True)
