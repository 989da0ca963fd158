"""Conversion of SB3's replay buffers, and of users' subclasses of them, to interval replay buffers."""

from functools import cache
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_delayed.data.buffers import DictIntervalReplayBuffer, IntervalReplayBuffer
from sb3_delayed.files import FORMAT_KEY

#: the attributes that converting a buffer sets, and that its own class must therefore not use
RESERVED_ATTRIBUTES = (
    *("index", "labels", "indexed_rewards", "is_redistributed", "tag_ledger", "batch_count"),
    *("_position", "_request"),
)


def choose_buffer_class(buffer_class: type[ReplayBuffer] | None, observation_space: spaces.Space) -> type[ReplayBuffer]:
    """Return the class that SB3 is to build, given ``replay_buffer_class``. ``attach_buffer`` converts it afterward."""
    if buffer_class in (None, ReplayBuffer, DictReplayBuffer, IntervalReplayBuffer, DictIntervalReplayBuffer):
        return DictReplayBuffer if isinstance(observation_space, spaces.Dict) else ReplayBuffer
    assert buffer_class is not None
    return buffer_class


def check_buffer_class(buffer_class: type) -> None:
    """Raise a ``ValueError`` unless ``buffer_class`` can hold reward intervals."""
    if issubclass(buffer_class, HerReplayBuffer):
        problem = "relabels rewards step by step, which a delayed reward does not allow: use HER with plain SB3"
    elif not issubclass(buffer_class, ReplayBuffer):
        problem = "is not a ReplayBuffer: derive it from SB3's ReplayBuffer or from sb3_delayed.IntervalReplayBuffer"
    else:
        return
    raise ValueError(f"replay_buffer_class={buffer_class.__name__} {problem}.")


@cache
def derive_buffer_class(base_class: type[ReplayBuffer]) -> type[IntervalReplayBuffer]:
    """Return a subclass of both ``base_class`` and ``IntervalReplayBuffer``, in which the user's overrides win."""
    interval_class = DictIntervalReplayBuffer if issubclass(base_class, DictReplayBuffer) else IntervalReplayBuffer
    if issubclass(interval_class, base_class):
        return interval_class

    def sample(self: Any, *args: Any, **kwargs: Any) -> Any:
        # The base class may read self.rewards itself, without calling super()._get_samples().
        self.synchronize()
        rewards, batch_count = self.rewards, self.batch_count
        self.rewards = self.labels
        try:
            return super(derived, self).sample(*args, **kwargs)
        finally:
            self.rewards, self.batch_count = rewards, batch_count + 1

    def get_samples(self: Any, batch_inds: np.ndarray, *args: Any, **kwargs: Any) -> Any:
        samples = super(derived, self)._get_samples(batch_inds, *args, **kwargs)
        # If the base class read the arrays itself, Eq. 8 can still find the histories: with one environment, a row
        # is a step. Other rewards or n-step returns would have needed super()._get_samples().
        request = self._request
        if (
            request
            and not request.sampled
            and (self.n_envs, request.n_steps) == (1, 1)
            and request.get_rewards == self.get_rewards
        ):
            request.sampled = (np.asarray(batch_inds) % self.buffer_size,) * 2
        return samples

    def get_single_step_samples(self: Any, *args: Any, **kwargs: Any) -> Any:
        # The base class may have an n_steps of its own, which ReplayBuffer._get_samples() would not read.
        n_steps, self.n_steps = self.n_steps, 1
        try:
            return interval_class._get_samples(self, *args, **kwargs)
        finally:
            self.n_steps = n_steps

    # A class made at run time has no path, so the buffer is pickled as its base class, and converted after loading.
    members: dict[str, Any] = {"__reduce__": lambda self: (object.__new__, (base_class,), self.__getstate__())}
    members["__module__"] = __name__
    derived: Any
    if base_class is NStepReplayBuffer:  # its n-step returns would cross breaks in a trajectory
        derived = type(base_class.__name__, (interval_class, base_class), members)
    else:
        single_step_class = type(interval_class.__name__, (interval_class,), {"_get_samples": get_single_step_samples})
        members |= {"sample": sample, "_get_samples": get_samples}
        derived = type(base_class.__name__, (base_class, single_step_class), members)
    return derived


def attach_buffer(buffer: Any, model: OffPolicyAlgorithm) -> IntervalReplayBuffer:
    """
    Check that ``buffer`` fits ``model``, give it the model's n-step settings, and return it as an interval buffer.

    One of SB3's buffers is converted in place, so that the user's references to it stay valid.
    """
    base_class: Any = type(buffer)
    check_buffer_class(base_class)
    if buffer.n_envs != model.n_envs:
        raise ValueError(
            f"The replay buffer has n_envs={buffer.n_envs} and the model has {model.n_envs}: "
            f"build or load the model with {buffer.n_envs} environments."
        )
    if (buffer.observation_space, buffer.action_space) != (model.observation_space, model.action_space):
        raise ValueError(
            f"The replay buffer has the spaces {buffer.observation_space} and {buffer.action_space}, and the model "
            f"{model.observation_space} and {model.action_space}: use a buffer from the same wrapped environment."
        )
    if not isinstance(buffer, IntervalReplayBuffer):
        if FORMAT_KEY not in vars(buffer):
            if names := [name for name in RESERVED_ATTRIBUTES if hasattr(buffer, name)]:
                raise ValueError(
                    f"{base_class.__name__} has the attributes {names}, which IntervalReplayBuffer uses: rename them."
                )
            vars(buffer)["ignores_model_n_steps"] = base_class not in (ReplayBuffer, DictReplayBuffer)
        uses_n_steps = base_class is ReplayBuffer and model.n_steps > 1
        source_class: Any = NStepReplayBuffer if uses_n_steps else base_class
        buffer.__class__ = derive_buffer_class(source_class)
        if FORMAT_KEY in vars(buffer):
            IntervalReplayBuffer.__setstate__(buffer, vars(buffer))
        else:
            buffer.create_index()
    if not getattr(buffer, "ignores_model_n_steps", False):
        buffer.n_steps, buffer.gamma = model.n_steps, model.gamma
    return buffer


def get_n_step_settings(buffer: IntervalReplayBuffer, model: OffPolicyAlgorithm) -> tuple[float, int]:
    """Return the ``gamma`` and ``n_steps`` of sampling. As in SB3, a user's buffer ignores the model's ``n_steps``."""
    if not getattr(buffer, "ignores_model_n_steps", False):
        return model.gamma, model.n_steps
    return (buffer.gamma, buffer.n_steps) if isinstance(buffer, NStepReplayBuffer) else (model.gamma, 1)
