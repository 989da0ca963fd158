"""The pieces that several base algorithms' updates share."""

from typing import Any

import torch as th

from sb3_delayed.learners.operations import Operations

type Metrics = dict[str, th.Tensor]


def get_entropy_coefficient(model: Any) -> th.Tensor:
    """Return α, without gradient. As in SAC and TQC, removing ``ent_coef_optimizer`` selects ``ent_coef_tensor``."""
    return model.ent_coef_tensor if model.ent_coef_optimizer is None else model.log_ent_coef.detach().exp()


def update_entropy_coefficient(model: Any, log_prob: th.Tensor, operations: Operations) -> Metrics:
    """Take α's step, if it is learned. It grows while the entropy is below its target."""
    if model.ent_coef_optimizer is None:
        return {}
    loss = operations.fit_entropy_coefficient(
        model.log_ent_coef, model.ent_coef_optimizer, log_prob.detach(), model.target_entropy
    )
    return {"ent_coef_loss": loss}
