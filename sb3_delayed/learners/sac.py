"""Soft Actor-Critic (Haarnoja et al., 2018)."""

from typing import Any

import torch as th

from sb3_delayed.data.batches import TransitionBatch
from sb3_delayed.hc.critic import HistoryTerms
from sb3_delayed.learners.common import Metrics, get_entropy_coefficient, update_entropy_coefficient
from sb3_delayed.learners.operations import Operations


def update_sac(model: Any, batch: TransitionBatch, history: HistoryTerms, operations: Operations, step: int) -> Metrics:
    """Update the entropy coefficient, the critics, the actor and the target networks."""
    if model.use_sde:
        model.actor.reset_noise()
    ent_coef = get_entropy_coefficient(model)
    samples = operations.sample_actions(model.actor, batch.observations, batch.next_observations, critic=model.critic)
    metrics = update_entropy_coefficient(model, samples.log_prob, operations)

    with th.no_grad():
        next_values = operations.compute_next_values(model.critic_target, batch, samples.next_actions)
        next_values = next_values.amin(1, keepdim=True).addcmul_(samples.next_log_prob, ent_coef, value=-1)
        targets = history.compute_targets(batch, next_values)
    critic_loss = operations.fit_critics(model.critic, batch, targets, 1 / 2, history)

    actor_loss = operations.fit_soft_actor(model.actor, model.critic, batch, samples, ent_coef)  # on C alone: Eq. 7

    if step % model.target_update_interval == 0:
        operations.update_targets([(model.critic, model.critic_target), *history.target_pairs], model.tau)
    return metrics | {"critic_loss": critic_loss, "actor_loss": actor_loss, "ent_coef": ent_coef}
