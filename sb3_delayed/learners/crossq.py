"""CrossQ (Bhatt et al., 2024): batch renormalization in place of target networks."""

from typing import Any

import torch as th

from sb3_delayed.data.batches import TransitionBatch
from sb3_delayed.hc.critic import HistoryTerms
from sb3_delayed.learners.common import Metrics, update_entropy_coefficient
from sb3_delayed.learners.operations import Operations, compute_squared_error


def update_crossq(
    model: Any, batch: TransitionBatch, history: HistoryTerms, operations: Operations, step: int
) -> Metrics:
    """Update the critics and, every ``policy_delay`` updates, the actor and the entropy coefficient."""
    if model.use_sde:
        model.actor.reset_noise()
    ent_coef = model.ent_coef_tensor if model.log_ent_coef is None else model.log_ent_coef.detach().exp()
    model.actor.set_bn_training_mode(False)
    with th.no_grad():
        next_actions, next_log_prob, *_ = operations.sample_actions(model.actor, batch.next_observations)

    # One pass, so that both halves are normalized by the same statistics.
    observations: Any = [batch.observations, batch.next_observations]
    model.critic.set_bn_training_mode(True)
    all_values = operations.forward_critic(model.critic, th.cat(observations), th.cat([batch.actions, next_actions]))
    model.critic.set_bn_training_mode(False)
    values, next_values = all_values.chunk(2)
    next_values = next_values.detach().amin(1, keepdim=True) - ent_coef * next_log_prob
    weight = values.shape[1] / 2
    critic_loss = weight * compute_squared_error(history.add_value(values), history.compute_targets(batch, next_values))
    operations.minimize(history.add_regularizer(critic_loss, weight), [model.critic.optimizer, *history.optimizers])
    operations.update_targets(history.target_pairs, 1.0)  # like the critics, H is its own target
    metrics = {"critic_loss": critic_loss, "ent_coef": ent_coef}
    if model._n_updates % model.policy_delay != 0:
        return metrics

    model.actor.set_bn_training_mode(True)
    samples = operations.sample_actions(model.actor, batch.observations, critic=model.critic)
    model.actor.set_bn_training_mode(False)
    metrics |= update_entropy_coefficient(model, samples.log_prob, operations)
    return metrics | {"actor_loss": operations.fit_soft_actor(model.actor, model.critic, batch, samples, ent_coef)}
