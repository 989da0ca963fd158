"""Running moments, as a module."""

import torch as th
from torch import nn


class RunningMoments(nn.Module):
    """
    The mean and variance of all the rows seen so far. They are buffers, so they are saved with the weights.

    :param shape: the shape of a row
    """

    count: th.Tensor
    mean: th.Tensor
    var: th.Tensor

    def __init__(self, shape: int | tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("count", th.tensor(0))
        self.register_buffer("mean", th.zeros(shape))
        self.register_buffer("var", th.ones(shape))

    @property
    def std(self) -> th.Tensor:
        """The standard deviation. Its floor is relative to the mean, above the rounding error of a constant."""
        return self.var.sqrt() + 1e-6 * self.mean.abs() + 1e-18

    def update(self, rows: th.Tensor) -> None:
        """Include ``rows`` in the moments."""
        self.count += len(rows)
        mean = rows.mean(0)
        fraction, shift = len(rows) / self.count, mean - self.mean
        self.var = (1 - fraction) * (self.var + fraction * shift.square()) + fraction * (rows - mean).square().mean(0)
        self.mean = self.mean + fraction * shift

    def forward(self, rows: th.Tensor) -> th.Tensor:
        """Standardize ``rows``."""
        return (rows - self.mean) / self.std
