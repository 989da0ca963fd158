"""The loop of updates around a learner, and the choice between the plain and the accelerated path."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3 import DQN
from torch.optim import Optimizer

from sb3_delayed.accelerated import can_accelerate, predict_actions
from sb3_delayed.data.batches import TransitionBatch
from sb3_delayed.hc.critic import HistoryTerms
from sb3_delayed.learners import Learner
from sb3_delayed.learners.common import Metrics
from sb3_delayed.learners.operations import Operations

NETWORK_ALIASES = ("actor", "actor_target", "critic", "critic_target", "q_net", "q_net_target")

#: takes a batch size, and returns a batch, its terms of Eq. 8, and metrics
type BatchSource = Callable[[int], tuple[TransitionBatch, HistoryTerms, Metrics]]


def can_accelerate_model(model: Any, optimizers: list[Optimizer]) -> bool:
    """Return whether ``can_accelerate`` accepts the optimizers, the policy, and any network set in place of one."""
    state, children = vars(model), list(model.policy.children())
    replaced = [state[name] for name in NETWORK_ALIASES if name in state and state[name] not in children]
    return can_accelerate([model.policy, *replaced], optimizers)


def check_metric(name: str, value: float, num_timesteps: int) -> None:
    """Raise a ``ValueError`` if a loss is not finite."""
    if not math.isfinite(value):
        raise ValueError(
            f"{name}={value} is not finite at num_timesteps={num_timesteps}. Look for NaN or infinite observations "
            "with VecCheckNan; if there are none, lower learning_rate."
        )


def run_updates(
    model: Any, learner: Learner, operations: Operations, source: BatchSource, gradient_steps: int, batch_size: int
) -> None:
    """Take ``gradient_steps`` updates, and log the mean of each metric under SB3's keys."""
    model._update_learning_rate(learner.get_optimizers(model))
    recorded = defaultdict(list)
    for step in range(gradient_steps):
        model._n_updates += 1
        batch, history, metrics = source(batch_size)
        for name, value in (learner.update(model, batch, history, operations, step) | metrics).items():
            recorded[name].append(value.detach())  # it stays on its device until the updates are done

    model.logger.record("train/n_updates", model._n_updates, exclude="tensorboard")
    for name, tensors in recorded.items():
        values = [tensor.item() for tensor in tensors]
        if name.endswith("explained_variance"):  # undefined on a batch whose interval rewards are all equal
            values = list(filter(math.isfinite, values))
        if values:
            check_metric(f"train/{name}", mean := sum(values) / len(values), model.num_timesteps)
            model.logger.record(f"train/{name}", mean)


def predict_accelerated(model: Any, observation: Any, deterministic: bool) -> np.ndarray | None:
    """Return the actions of SB3's ``predict`` for vector observations; None if it cannot be accelerated."""
    policy, space = model.policy, model.observation_space
    is_vector = type(observation) is np.ndarray and type(space) is spaces.Box and 0 < observation.ndim < 3
    if not (is_vector and observation.shape[-1:] == space.shape):
        return None
    network: Any = getattr(policy, "q_net" if isinstance(model, DQN) else "actor", None)
    if not can_accelerate([network], parents=[policy]):
        return None
    batch = np.array(observation, np.float32, ndmin=2)
    if isinstance(model, DQN) and not deterministic and np.random.rand() < model.exploration_rate:
        actions = np.array([model.action_space.sample() for _ in batch])
    else:
        if policy.training or network.training:
            policy.set_training_mode(False)
        actions = predict_actions(network, batch, deterministic)
        if not isinstance(model, DQN):
            actions = policy.unscale_action(actions.reshape(-1, *model.action_space.shape))
    return actions if observation.ndim == 2 else actions[0, ...]
