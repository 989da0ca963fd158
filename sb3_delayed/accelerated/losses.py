"""The critics' losses, each with its gradient with respect to the values, in a few passes outside autograd."""

import numpy as np
import torch as th

from sb3_delayed.accelerated.kernels import wrap_scalar


def differentiate_squared_error(values: th.Tensor, targets: th.Tensor, weight: float) -> tuple[th.Tensor, th.Tensor]:
    """Return ``weight`` times the sum of each column's mean squared error, and its gradient."""
    errors = values.numpy() - targets.numpy()
    grad = errors * (2 * weight / len(errors))
    return wrap_scalar(np.vdot(errors, grad) / 2), th.from_numpy(grad)


def differentiate_huber_loss(values: th.Tensor, targets: th.Tensor, actions: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """Return the mean Huber loss of the columns that ``actions`` selects, and its gradient."""
    grad = np.zeros(values.shape, np.float32)
    selected = np.arange(len(grad))[:, None], actions.numpy().astype(np.intp)
    errors = values.numpy()[selected] - targets.numpy()
    clamped = np.minimum(np.maximum(errors, -1), 1)
    grad[selected] = slopes = clamped / len(grad)
    return wrap_scalar(np.vdot(errors - 0.5 * clamped, slopes)), th.from_numpy(grad)


def differentiate_quantile_loss(
    values: th.Tensor, targets: th.Tensor, critic_count: int
) -> tuple[th.Tensor, th.Tensor]:
    """
    Return TQC's quantile Huber loss, averaged over all pairs of a quantile and a target, and its gradient.

    :param values: (batch, critics × quantiles)
    :param targets: (batch, targets)
    """
    quantile_count = values.shape[1] // critic_count
    asymmetries = (0.5 - th.arange(0.5, quantile_count) / quantile_count).repeat(critic_count)
    errors = values[:, None] - targets[:, :, None]
    clamped = errors.clamp(-1, 1)
    errors.sub_(clamped, alpha=0.5)
    # The weight of an error at the level τ is 1/2 + (1/2 − τ)·sign(error). These slopes are doubled.
    slopes = clamped.addcmul_(clamped.abs(), asymmetries, value=2)
    scale = 0.5 / slopes.numel()
    return errors.mul_(slopes).sum().mul_(scale), slopes.sum(1).mul_(scale)
