"""Proximal Policy Optimization (Schulman et al., 2017) on the accelerated path. The plain path is SB3's own."""

from collections import defaultdict
from typing import Any

import numpy as np
from stable_baselines3.common.utils import explained_variance

from sb3_delayed import accelerated


def _backpropagate_loss(model: Any, stacks: Any, samples: Any, clip_ranges: dict[str, float]) -> dict[str, float]:
    """Set the policy's gradients to those of PPO's loss on a minibatch, and return its metrics."""
    advantages, old_values, count = samples.advantages.numpy(), samples.old_values.numpy(), len(samples.advantages)
    forward_pass = accelerated.ActorCriticPass(model.policy, stacks, samples.observations, samples.actions.numpy())
    if model.normalize_advantage and count > 1:
        advantages = advantages - advantages.sum() / count
        advantages /= np.sqrt(advantages @ advantages / (count - 1)) + 1e-8

    log_ratios, limit = forward_pass.log_prob - samples.old_log_prob.numpy(), clip_ranges["clip_range"]
    ratios = np.exp(log_ratios)
    gains = advantages * ratios
    surrogates = np.minimum(gains, advantages * np.minimum(np.maximum(ratios, 1 - limit), 1 + limit))
    values, has_gradient = forward_pass.values, np.True_
    if (value_limit := clip_ranges.get("clip_range_vf")) is not None:
        changes = values - old_values
        values, has_gradient = old_values + changes.clip(-value_limit, value_limit), np.abs(changes) <= value_limit
    errors = values - samples.returns.numpy()
    forward_pass.backward(
        values_grad=errors * has_gradient * (2 * model.vf_coef / count),
        log_prob_grad=gains * (surrogates == gains) / -count,
        entropy_grad=-model.ent_coef,
    )

    policy_loss, value_loss = -float(surrogates.sum()) / count, float(errors @ errors) / count
    return {
        "entropy_loss": -forward_pass.entropy,
        "policy_gradient_loss": policy_loss,
        "value_loss": value_loss,
        "approx_kl": float((ratios - 1 - log_ratios).sum()) / count,
        "clip_fraction": np.count_nonzero(np.abs(ratios - 1) > limit) / count,
        "loss": policy_loss - model.ent_coef * forward_pass.entropy + model.vf_coef * value_loss,
    }


def train_ppo(model: Any, stacks: Any) -> dict[str, float]:
    """
    Make the updates of ``PPO.train``, and return the metrics that it logs, but for ``n_updates``.

    :param stacks: the result of ``extract_actor_critic_layers`` on the model's policy
    """
    policy, buffer = model.policy, model.rollout_buffer
    policy.set_training_mode(True)
    model._update_learning_rate(policy.optimizer)
    schedules = {"clip_range": model.clip_range, "clip_range_vf": model.clip_range_vf}
    clip_ranges = {name: each(model._current_progress_remaining) for name, each in schedules.items() if each}
    recorded: dict[str, list[float]] = defaultdict(list)
    exceeds_target = False
    for epoch in range(model.n_epochs):
        recorded["approx_kl"].clear()  # SB3 logs that of the last epoch
        for samples in buffer.get(model.batch_size):
            metrics = _backpropagate_loss(model, stacks, samples, clip_ranges)
            for name, value in metrics.items():
                recorded[name].append(value)
            if exceeds_target := model.target_kl is not None and metrics["approx_kl"] > 1.5 * model.target_kl:
                break
            accelerated.clip_gradients(policy.optimizer, model.max_grad_norm)
            accelerated.step_optimizers([policy.optimizer])
        model._n_updates += 1
        if exceeds_target:
            if model.verbose >= 1:
                print(f"Early stopping at step {epoch}: approx_kl={metrics['approx_kl']:.2f} exceeds 1.5 * target_kl.")
            break

    result = {name: float(np.mean(values)) for name, values in recorded.items()} | {"loss": recorded["loss"][-1]}
    result["explained_variance"] = explained_variance(buffer.values.flatten(), buffer.returns.flatten())
    if hasattr(policy, "log_std"):
        result["std"] = policy.log_std.exp().mean().item()
    return result | clip_ranges
