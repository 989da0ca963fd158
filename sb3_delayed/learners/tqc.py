"""Truncated Quantile Critics (Kuznetsov et al., 2020)."""

from typing import Any

import torch as th

from sb3_delayed.data.batches import TransitionBatch
from sb3_delayed.hc.critic import HistoryTerms
from sb3_delayed.learners.common import Metrics, get_entropy_coefficient, update_entropy_coefficient
from sb3_delayed.learners.operations import Operations


def update_tqc(model: Any, batch: TransitionBatch, history: HistoryTerms, operations: Operations, step: int) -> Metrics:
    """Update the entropy coefficient, the quantile critics, the actor and the target networks."""
    if model.use_sde:
        model.actor.reset_noise()
    ent_coef = get_entropy_coefficient(model)
    samples = operations.sample_actions(model.actor, batch.observations, batch.next_observations, critic=model.critic)
    metrics = update_entropy_coefficient(model, samples.log_prob, operations)

    with th.no_grad():
        next_quantiles = operations.compute_next_values(model.critic_target, batch, samples.next_actions)
        kept_count = next_quantiles.shape[1] - model.top_quantiles_to_drop_per_net * model.critic.n_critics
        next_quantiles = operations.sort_rows(next_quantiles)[:, :kept_count]
        targets = history.compute_targets(batch, next_quantiles - ent_coef * samples.next_log_prob)
    critic_loss = operations.fit_quantile_critics(model.critic, batch, targets, history)

    actor_loss = operations.fit_soft_actor(model.actor, model.critic, batch, samples, ent_coef, takes_minimum=False)

    if step % model.target_update_interval == 0:
        operations.update_targets([(model.critic, model.critic_target), *history.target_pairs], model.tau)
    return metrics | {"critic_loss": critic_loss, "actor_loss": actor_loss, "ent_coef": ent_coef}
