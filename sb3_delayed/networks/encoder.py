"""The encoding of observations and actions as the vectors that reward models read."""

from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first, preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.vec_env import VecTransposeImage
from torch import nn


def flatten_values(values: Any, space: spaces.Space) -> th.Tensor:
    """Encode a batch of elements of ``space`` as float vectors, (batch, flatdim). Categories become one-hot."""
    if isinstance(space, spaces.Dict):
        return th.cat([flatten_values(values[key], part) for key, part in space.items()], dim=1)
    encoded: Any = preprocess_obs(values, space, normalize_images=False)
    return encoded.reshape(len(values), -1)


def transpose_images(space: spaces.Space) -> spaces.Space:
    """Return ``space`` with the channels of its images first, as SB3's algorithms arrange them."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, transpose_images(part)) for key, part in space.items()])
    if isinstance(space, spaces.Box) and is_image_space(space) and not is_image_space_channels_first(space):
        return VecTransposeImage.transpose_space(space)
    return space


def make_features_extractor(space: spaces.Space) -> BaseFeaturesExtractor:
    """Return the features extractor that SB3's policies use for ``space`` by default."""
    if isinstance(space, spaces.Dict):
        return CombinedExtractor(space)
    return NatureCNN(space) if is_image_space(space) else FlattenExtractor(space)


class StepEncoder(nn.Module):
    """
    Encodes a step as its observation's features, followed by its action.

    :param features_extractor: an extractor for ``observation_space`` that no policy shares
    :param normalize_images: whether to divide images by 255
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        features_extractor: BaseFeaturesExtractor,
        normalize_images: bool = True,
    ) -> None:
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space
        self.features_extractor, self.normalize_images = features_extractor, normalize_images
        self.features_dim = features_extractor.features_dim
        self.step_dim = self.features_dim + spaces.flatdim(action_space)

    @classmethod
    def from_policy(cls, policy: Any) -> StepEncoder:
        """Return an encoder with a new features extractor: of the policy's kind, or SB3's default if it has none."""
        space = policy.observation_space
        extractor = (
            policy.make_features_extractor() if policy.features_extractor_class else make_features_extractor(space)
        )
        return cls(space, policy.action_space, extractor, policy.normalize_images)

    def extract_features(self, observations: PyTorchObs) -> th.Tensor:
        """Return the features of each observation, (batch, features_dim)."""
        return self.features_extractor(preprocess_obs(observations, self.observation_space, self.normalize_images))

    def forward(self, observations: PyTorchObs, actions: th.Tensor) -> th.Tensor:
        """Return the encoded steps, (batch, step_dim)."""
        extractor = self.features_extractor
        if len(actions) == 1 and extractor.training:  # batch normalization cannot train on one row
            try:
                extractor.eval()
                return self.forward(observations, actions)
            finally:
                extractor.train()
        return th.cat([self.extract_features(observations), flatten_values(actions, self.action_space)], dim=1)
