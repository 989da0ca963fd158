"""The H-regularizer of Eq. 9. Its arguments are columns, (batch, 1), that hold 0 wherever ``has_reward`` is 0."""

import torch as th


def compute_regularizer(predictions: th.Tensor, interval_rewards: th.Tensor, has_reward: th.Tensor) -> th.Tensor:
    """Return the mean squared error of H on the intervals that have a reward, or 0 if none has."""
    return th.nn.functional.mse_loss(predictions, interval_rewards, reduction="sum") / has_reward.sum().clamp_(min=1)


def compute_explained_variance(predictions: th.Tensor, interval_rewards: th.Tensor, has_reward: th.Tensor) -> th.Tensor:
    """Return 1 − Var(reward − prediction) / Var(reward) on those intervals; not finite if their rewards are equal."""
    values = th.cat([interval_rewards - predictions.detach(), interval_rewards], dim=1)
    values = (values - values.index_select(0, has_reward.argmax(0))) * has_reward  # equal values give exactly 0
    unexplained, total = ((values - values.sum(0) / has_reward.sum()) * has_reward).square().sum(0)
    return 1 - unexplained / total
