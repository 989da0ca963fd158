"""
Faster forms of SB3's forward passes and optimizer steps, for a CPU. This package alone uses private torch APIs.

Call its functions only on objects that ``can_accelerate`` has accepted. Importing it touches no private API.
"""

from sb3_delayed.accelerated.actor_critic import ActorCriticPass, extract_actor_critic_layers
from sb3_delayed.accelerated.gate import can_accelerate
from sb3_delayed.accelerated.gru import unroll_gru
from sb3_delayed.accelerated.kernels import wrap_scalar
from sb3_delayed.accelerated.losses import (
    differentiate_huber_loss,
    differentiate_quantile_loss,
    differentiate_squared_error,
)
from sb3_delayed.accelerated.networks import (
    forward_actor,
    forward_critic,
    forward_q_network,
    predict_actions,
    sample_actions,
)
from sb3_delayed.accelerated.optimizers import clip_gradients, step_optimizers, update_target
from sb3_delayed.accelerated.passes import forward_networks
from sb3_delayed.accelerated.updates import (
    Loss,
    backpropagate_deterministic_actor,
    backpropagate_soft_actor,
    backpropagate_values,
    start_actor_pass,
)

__all__ = [
    "ActorCriticPass",
    "Loss",
    "backpropagate_deterministic_actor",
    "backpropagate_soft_actor",
    "backpropagate_values",
    "can_accelerate",
    "clip_gradients",
    "differentiate_huber_loss",
    "differentiate_quantile_loss",
    "differentiate_squared_error",
    "extract_actor_critic_layers",
    "forward_actor",
    "forward_critic",
    "forward_networks",
    "forward_q_network",
    "predict_actions",
    "sample_actions",
    "start_actor_pass",
    "step_optimizers",
    "unroll_gru",
    "update_target",
    "wrap_scalar",
]
