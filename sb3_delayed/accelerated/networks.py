"""The forward passes of SB3's actors, critics and Q-networks, on fused layers."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn.policies import QNetwork
from stable_baselines3.td3.policies import Actor as DeterministicActor

from sb3_delayed.accelerated.gaussian import GaussianPass, attach_to_graph, squash_gaussian
from sb3_delayed.accelerated.layers import Layer, extract_layers
from sb3_delayed.accelerated.passes import forward_layers, forward_networks


def extract_features(model: Any, obs: Any, frozen: bool = False) -> th.Tensor:
    """Return the output of a model's features extractor; without gradients if ``frozen``."""
    extractor = model._modules["features_extractor"]
    if type(extractor) is FlattenExtractor and type(model.observation_space) is spaces.Box and obs.dim() == 2:
        return obs if obs.dtype is th.float32 else obs.float()
    with th.set_grad_enabled(th.is_grad_enabled() and not frozen):
        return model.extract_features(obs, extractor)


def extract_gaussian_layers(actor: Any) -> tuple[list[Layer], list[Layer]] | None:
    """Return a squashed Gaussian actor's hidden layers and its two heads, if all of them can be fused."""
    if actor.use_sde:
        return None
    modules = actor._modules
    hidden, heads = extract_layers(modules["latent_pi"]), extract_layers([modules["mu"], modules["log_std"]])
    return (hidden, heads) if hidden and heads and list(map(type, heads)) == [Layer, Layer] else None


def sample_actions(actor: Any, obs: PyTorchObs, *later: PyTorchObs) -> tuple[th.Tensor, ...] | None:
    """Return ``action_log_prob`` of ``obs``, then of ``later`` without gradients; None if it cannot be fused."""
    if (layers := extract_gaussian_layers(actor)) is None:
        return None
    batches = [extract_features(actor, obs), *(extract_features(actor, each, frozen=True) for each in later)]
    return attach_to_graph(GaussianPass(batches, *layers, actor.action_dist.epsilon), batches[0])


def forward_actor(actor: Any, obs: PyTorchObs) -> th.Tensor:
    """Return the actions of a TD3 actor."""
    return forward_networks([actor._modules["mu"]], extract_features(actor, obs))


def forward_critic(critic: Any, obs: PyTorchObs, actions: th.Tensor, frozen: bool, first_only: bool) -> th.Tensor:
    """Return the outputs of a critic's networks, or of its first, concatenated; see ``forward_networks``."""
    inputs = th.cat([extract_features(critic, obs, frozen or critic.share_features_extractor), actions], dim=1)
    return forward_networks(critic.q_networks[:1] if first_only else critic.q_networks, inputs, frozen)


def forward_q_network(network: Any, obs: PyTorchObs) -> th.Tensor:
    """Return a DQN network's value of each action."""
    return forward_networks([network._modules["q_net"]], extract_features(network, obs))


def predict_actions(network: Any, observations: np.ndarray, deterministic: bool) -> np.ndarray:
    """Return the scaled actions of an actor or a DQN network for a batch of vector observations."""
    obs = th.from_numpy(observations)
    with th.no_grad():
        if type(network) is QNetwork:
            return forward_q_network(network, obs).argmax(1).numpy()
        if type(network) is DeterministicActor:
            return forward_actor(network, obs).numpy()
        if (layers := extract_gaussian_layers(network)) is None:
            return network._predict(obs, deterministic).numpy()
        hidden, (mean_layer, log_std_layer) = layers
        latent = forward_layers(hidden, extract_features(network, obs))[-1]
        mean = mean_layer.forward(latent)
        if deterministic:
            return np.tanh(mean.numpy())
        return squash_gaussian(mean.numpy(), log_std_layer.forward(latent).numpy(), th.randn_like(mean).numpy())[0]
