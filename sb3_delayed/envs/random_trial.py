"""A trial of training's reward model on random valid actions."""

from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import spaces
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecEnv

from sb3_delayed.algorithms.rollouts import RolloutTracker
from sb3_delayed.data.buffers import IntervalReplayBuffer
from sb3_delayed.data.episode import make_buffer
from sb3_delayed.networks.encoder import StepEncoder
from sb3_delayed.redistribution.labeler import RewardLabeler
from sb3_delayed.redistribution.redistributor import RewardRedistributor


def sample_valid_action(space: spaces.Space, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample uniformly from the actions that ``mask`` allows. It has MaskablePPO's layout: one block a dimension."""
    counts = [space.n] if isinstance(space, spaces.Discrete) else getattr(space, "nvec", np.full(space.shape or (), 2))
    blocks = np.split(np.ravel(mask), np.cumsum(counts)[:-1])
    if np.size(mask) != np.sum(counts) or not all(block.any() for block in blocks):
        raise ValueError(
            f"action_masks() returned {mask} for {space}: return {np.sum(counts)} booleans, with at least one valid "
            "value for each dimension of the action."
        )
    return np.array([rng.choice(np.flatnonzero(block)) for block in blocks], space.dtype).reshape(space.shape or ())


def run_random_trial(
    env: VecEnv, step_count: int, seed: int | None
) -> tuple[IntervalReplayBuffer, RewardRedistributor]:
    """Return ``step_count`` random steps of each environment, and the reward model that training has after them."""
    observation_space, action_space = env.observation_space, deepcopy(env.action_space)
    parts = observation_space.values() if isinstance(observation_space, spaces.Dict) else [observation_space]
    # H would take minutes to train on images, so the closed-form term then stands alone.
    has_images = any(map(is_image_space, parts))
    encoder = StepEncoder(observation_space, action_space, FlattenExtractor(observation_space)) if has_images else None
    model = RewardRedistributor(observation_space, action_space, seed=seed, device="cpu", encoder=encoder)
    buffer = make_buffer(step_count * env.num_envs, observation_space, action_space, env.num_envs)
    uses_masks = not isinstance(action_space, spaces.Box) and is_masking_supported(env)

    action_space.seed(None if seed is None else seed + env.num_envs)  # no environment has this seed
    if seed is not None:
        env.seed(seed)
    tracker, labeler = RolloutTracker(env, buffer, env.reset()), RewardLabeler(model, buffer)
    tracker.break_trajectory(unseen_start=False)
    for _ in range(step_count):
        if uses_masks:
            actions: Any = [
                sample_valid_action(action_space, mask, action_space.np_random) for mask in get_action_masks(env)
            ]
        else:
            actions = [action_space.sample() for _ in range(env.num_envs)]
        actions = np.array(actions)
        tracker.store_step(actions, *env.step(actions))
        tracker.flush_steps()
        labeler.advance(0 if has_images else 1)
    labeler.label_new_steps()
    return buffer, model
