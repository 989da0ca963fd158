"""Twin Delayed DDPG (Fujimoto et al., 2018)."""

from typing import Any

import torch as th

from sb3_delayed.data.batches import TransitionBatch
from sb3_delayed.hc.critic import HistoryTerms
from sb3_delayed.learners.common import Metrics
from sb3_delayed.learners.operations import Operations


def update_td3(model: Any, batch: TransitionBatch, history: HistoryTerms, operations: Operations, step: int) -> Metrics:
    """Update the critics and, every ``policy_delay`` updates, the actor and the target networks."""
    with th.no_grad():
        noise = th.empty_like(batch.actions).normal_(0, model.target_policy_noise)
        noise.clamp_(-model.target_noise_clip, model.target_noise_clip)
        next_actions = noise.add_(operations.forward_actor(model.actor_target, batch.next_observations)).clamp_(-1, 1)
        next_values = operations.compute_next_values(model.critic_target, batch, next_actions).amin(1, keepdim=True)
        targets = history.compute_targets(batch, next_values)
    critic_loss = operations.fit_critics(model.critic, batch, targets, 1.0, history)
    if model._n_updates % model.policy_delay != 0:
        return {"critic_loss": critic_loss}

    actor_loss = operations.fit_deterministic_actor(model.actor, model.critic, batch)

    pairs = [(model.critic, model.critic_target), (model.actor, model.actor_target), *history.target_pairs]
    operations.update_targets(pairs, model.tau)
    return {"critic_loss": critic_loss, "actor_loss": actor_loss}
