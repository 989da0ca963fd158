"""What the off-policy and on-policy mixins share: building a model's redistributor, and logging its state."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch as th
from stable_baselines3.common.logger import Logger

from sb3_delayed.data.buffers import IntervalReplayBuffer
from sb3_delayed.networks.encoder import StepEncoder
from sb3_delayed.redistribution.redistributor import RewardRedistributor
from sb3_delayed.validation import check_boolean


@contextmanager
def explain_action_space_error() -> Iterator[None]:
    """Add the classes that take each action space to SB3's error about an unsupported one."""
    try:
        yield
    except AssertionError as error:
        if "as action spaces" in str(error):
            error.add_note(
                "Use HCSAC for a Box action space, HCDQN for Discrete, "
                "or HCPPO for Box, Discrete, MultiDiscrete or MultiBinary."
            )
        raise


def make_redistributor(model: Any) -> RewardRedistributor:
    """Return a redistributor with the model's options, and with a features extractor of its policy's kind."""
    with th.random.fork_rng(devices=[]):  # so that the base algorithm gets the random numbers that it would in SB3
        encoder = StepEncoder.from_policy(model.policy)
    redistributor = RewardRedistributor(
        model.observation_space,
        model.action_space,
        history=model.history,
        history_kwargs=model.history_kwargs,
        overlap=model.overlap,
        seed=th.initial_seed() % 2**32 if model.seed is None else model.seed,
        device=model.device,
        encoder=encoder,
    )
    redistributor.uses_selection = check_boolean("detect_prizes", model.detect_prizes)
    normalizer = model.get_vec_normalize_env()
    if normalizer is not None and normalizer.norm_obs:  # a user's extractor or network expects that
        redistributor.optimizer_state.standardizer.enable(normalizer.norm_obs_keys)
    return redistributor


def record_intervals(buffer: IntervalReplayBuffer, logger: Logger) -> None:
    """Log the mean length of the last 100 intervals that received a reward, and the state of any tagged rewards."""
    buffer.synchronize()
    if lengths := buffer.index.recent_lengths:
        logger.record("rollout/interval_len_mean", sum(lengths) / len(lengths))
    if buffer.tag_ledger.is_in_use:
        logger.record("rollout/waiting_steps", buffer.index.waiting_row_count)
        logger.record("rollout/dropped_rewards", buffer.tag_ledger.dropped_count)


def record_selection(redistributor: RewardRedistributor, logger: Logger) -> None:
    """Log whether rewards stay where they arrive, and the held-out scores behind that."""
    logger.record("rollout/payouts_are_prizes", int(not redistributor.redistributes))
    scores = redistributor.optimizer_state.selector.compute_scores()
    for name, score in zip(("holdout_r2", "last_step_holdout_r2"), scores, strict=True):
        if math.isfinite(score):
            logger.record(f"rollout/{name}", score)


def record_training(redistributor: RewardRedistributor, logger: Logger) -> None:
    """Log the metrics of H's latest training step, if there has been one since the last call."""
    while redistributor.metrics:
        name, value = redistributor.metrics.popitem()
        logger.record(f"train/{name}", value)
