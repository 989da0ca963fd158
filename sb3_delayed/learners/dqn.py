"""Deep Q-learning (Mnih et al., 2015)."""

from typing import Any

import torch as th

from sb3_delayed.data.batches import TransitionBatch
from sb3_delayed.hc.critic import HistoryTerms
from sb3_delayed.learners.common import Metrics
from sb3_delayed.learners.operations import Operations


def update_dqn(model: Any, batch: TransitionBatch, history: HistoryTerms, operations: Operations, step: int) -> Metrics:
    """Update the Q-network. Target networks follow the count of environment steps, in ``_on_step``."""
    with th.no_grad():
        next_values = operations.forward_q_network(model.q_net_target, batch.next_observations).amax(1, keepdim=True)
        targets = history.compute_targets(batch, next_values)
    optimizer = model.policy.optimizer
    loss = operations.backpropagate_q_network(model.q_net, optimizer, batch, targets, history)
    operations.clip_gradients(model.q_net, optimizer, model.max_grad_norm)
    operations.step([optimizer, *history.optimizers])
    return {"loss": loss}
