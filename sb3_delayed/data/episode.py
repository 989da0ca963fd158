"""Episodes that were recorded outside an algorithm, and their conversion to a replay buffer."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import maybe_transpose

from sb3_delayed.data.batches import Observations, map_observations
from sb3_delayed.data.buffers import DictIntervalReplayBuffer, IntervalReplayBuffer
from sb3_delayed.data.index import MARKED, USES_MARKS

REWARD_SPACE = spaces.Box(-np.inf, np.inf, ())
#: by what fraction an action may exceed a bound, as one that was rounded for a log may
ROUNDING_TOLERANCE = 1e-3


def stack_observations(observations: Any) -> Observations:
    """Convert an array, a list of observations, a list of dicts or a dict of arrays to an array or a dict of them."""
    if not isinstance(observations, dict) and len(observations) > 0 and isinstance(observations[0], dict):
        observations = {key: [observation[key] for observation in observations] for key in observations[0]}
    return map_observations(np.asarray, observations)


class EpisodeSource(NamedTuple):
    """Where in a data frame an episode came from."""

    episode_id: Any
    rows: Any  # the index label of each step
    final_row: Any  # that of the final observation
    observation_columns: list[Any]
    action_columns: list[Any]


@dataclass(eq=False)
class Episode:
    """
    One episode of n steps.

    :param observations: n + 1 observations: an array or a list; for a Dict space, a list of dicts or a dict of arrays
    :param actions: n actions, as the environment received them
    :param rewards: n rewards, with 0 where none arrived
    :param terminated: whether the episode terminated, as opposed to being truncated
    :param interval_ends: n booleans that mark the steps whose rewards are interval rewards; by default, the steps
        with a non-zero reward
    :param source: set by ``extract_episodes``
    """

    observations: Any
    actions: Any
    rewards: Any
    terminated: bool = False
    interval_ends: Any = None
    _: KW_ONLY
    source: EpisodeSource | None = None

    def __post_init__(self) -> None:
        self.observations, self.actions = stack_observations(self.observations), np.asarray(self.actions)
        self.rewards = np.asarray(self.rewards, np.float64).reshape(-1)
        step_count = len(self.actions)
        arrays = self.observations.values() if isinstance(self.observations, dict) else [self.observations]
        for array in arrays:
            if step_count == 0 or len(array) != step_count + 1:
                raise ValueError(
                    f"Got {len(array)} observations and {step_count} actions: pass at least one action, the "
                    "observation before each, and the observation after the last."
                )
        if self.interval_ends is not None:
            self.interval_ends = np.asarray(self.interval_ends, bool).reshape(-1)
        for name, values in (("rewards", self.rewards), ("interval_ends", self.interval_ends)):
            if values is not None and len(values) != step_count:
                raise ValueError(f"Got {len(values)} {name} and {step_count} actions: pass one for each action.")

    def __len__(self) -> int:
        return len(self.actions)


def to_episode(episode: Any) -> Episode:
    """Return an ``Episode`` as it is, and convert Minari's ``EpisodeData``."""
    if isinstance(episode, Episode):
        return episode
    if not all(hasattr(episode, name) for name in ("observations", "actions", "rewards", "terminations")):
        raise TypeError(f"Expected an sb3_delayed.Episode or Minari's EpisodeData, got {type(episode).__name__}.")
    interval_ends = (getattr(episode, "infos", None) or {}).get("interval_end")
    if interval_ends is not None:
        interval_ends = interval_ends[-len(episode.rewards) :]  # Minari also stores the info of the reset
    return Episode(episode.observations, episode.actions, episode.rewards, episode.terminations[-1], interval_ends)


def list_episodes(episodes: Iterable[Any]) -> list[Episode]:
    """Return a non-empty list of ``Episode`` objects."""
    if isinstance(episodes, Episode) or hasattr(episodes, "columns"):
        raise TypeError(
            f"episodes must be an iterable of episodes, got one {type(episodes).__name__}: put an Episode in a list, "
            "or convert a data frame with extract_episodes()."
        )
    if not (result := list(map(to_episode, episodes))):
        raise ValueError("episodes is empty: pass at least one Episode.")
    return result


def _find_valid_values(values: np.ndarray, space: spaces.Space, checks_bounds: bool) -> np.ndarray:
    is_valid = np.isfinite(values)
    if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)):
        counts = space.n if isinstance(space, spaces.Discrete) else getattr(space, "nvec", 2)
        is_valid &= (values >= 0) & (values < counts) & (values == np.floor(values))
    elif isinstance(space, spaces.Box) and checks_bounds:
        low, high = space.low.astype(np.float64), space.high.astype(np.float64)
        margin = ROUNDING_TOLERANCE * np.minimum(np.abs(values), high - low)
        is_valid &= (values >= low - margin) & (values <= high + margin)
    return is_valid


def conform_to_space(
    name: str,
    values: Any,
    space: spaces.Space,
    checks_bounds: bool = False,
    labels: tuple[Any, list[Any]] | None = None,
) -> Any:
    """
    Return a sequence of elements of ``space`` in that space's shape, or raise an error that names ``name``.

    :param checks_bounds: whether a value outside the bounds of a Box is an error
    :param labels: the rows and the columns of a data frame that hold ``values``
    """
    if isinstance(space, spaces.Dict):
        if not isinstance(values, dict) or not values.keys() >= space.keys():
            raise ValueError(f"{name} must be dicts with the keys {list(space.keys())}.")
        return {key: conform_to_space(f"{name}[{key!r}]", values[key], part) for key, part in space.items()}
    if isinstance(values, dict) or values.dtype.kind not in "biuf" or values[0].size != np.prod(space.shape or ()):
        actual = "dicts" if isinstance(values, dict) else f"{values.dtype} of shape {values.shape[1:]}"
        actual += "" if labels is None else f" from the columns {labels[1]}"
        raise ValueError(f"{name} must be numbers of shape {space.shape} at each step to fit {space}, got {actual}.")
    values = maybe_transpose(values, space).reshape(len(values), *(space.shape or ()))
    is_valid = _find_valid_values(values, space, checks_bounds).reshape(len(values), -1)
    if not is_valid.all():
        step, column = np.argwhere(~is_valid)[0].tolist()
        if labels is None:
            raise ValueError(f"{name} has {values[step]} at step {step}, which is not a finite element of {space}.")
        raise ValueError(
            f"Column {labels[1][column]!r} has {values[step].flat[column]} in row {labels[0][step]!r}, which is "
            f"outside {space}: correct the value or the space."
        )
    return values


def conform_episode(
    number: int, episode: Episode, observation_space: spaces.Space, action_space: spaces.Space, checks_bounds: bool
) -> tuple[Any, np.ndarray, np.ndarray]:
    """Return an episode's observations, scaled actions and rewards, or raise an error that locates an invalid value."""
    name, source = f"Episode {number}", episode.source
    rows = [] if source is None else [*source.rows, source.final_row]
    observation_labels, action_labels = (
        source and (rows, source.observation_columns),
        source and (rows, source.action_columns),
    )
    observations = conform_to_space(
        f"{name}: observations", episode.observations, observation_space, False, observation_labels
    )
    actions = conform_to_space(f"{name}: actions", episode.actions, action_space, checks_bounds, action_labels)
    rewards = conform_to_space(f"{name}: rewards", episode.rewards, REWARD_SPACE)
    return observations, make_action_scaler(action_space)(actions).reshape(len(episode), -1), rewards


def make_action_scaler(space: spaces.Space) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that scales actions as SB3's off-policy algorithms store them: to [-1, 1] in a bounded Box."""
    if not (isinstance(space, spaces.Box) and space.is_bounded()):
        return lambda actions: actions
    half_range = np.where(space.high > space.low, space.high - space.low, 1) / 2
    return lambda actions: (actions - space.low) / half_range - 1


def make_buffer(
    size: int, observation_space: spaces.Space, action_space: spaces.Space, n_envs: int = 1
) -> IntervalReplayBuffer:
    """Return an empty buffer of ``size`` steps on the CPU, for actions that ``make_action_scaler`` has scaled."""
    buffer_class = DictIntervalReplayBuffer if isinstance(observation_space, spaces.Dict) else IntervalReplayBuffer
    buffer = buffer_class(size, observation_space, action_space, "cpu", n_envs)
    if isinstance(action_space, spaces.Box):
        buffer.actions = np.zeros(buffer.actions.shape, np.float32)  # scaled actions are fractions
    return buffer


def store_episodes(
    episodes: Iterable[Any], observation_space: spaces.Space, action_space: spaces.Space, checks_bounds: bool = True
) -> IntervalReplayBuffer:
    """Return a new buffer that holds ``episodes``, in order, from row 0. ``checks_bounds`` applies to the actions."""
    episodes = list_episodes(episodes)
    size = sum(map(len, episodes))
    buffer: Any = make_buffer(size, observation_space, action_space)
    flags, stop = np.zeros((size, 1), np.uint8), 0
    for number, episode in enumerate(episodes):
        rows = slice(stop, stop := stop + len(episode))
        observations, actions, rewards = conform_episode(
            number, episode, observation_space, action_space, checks_bounds
        )
        for key in observations if isinstance(observations, dict) else [...]:
            values = observations[key].reshape(-1, *buffer.observations[key].shape[1:])
            buffer.observations[key][rows], buffer.next_observations[key][rows] = values[:-1], values[1:]
        buffer.actions[rows, 0], buffer.rewards[rows, 0] = actions, rewards
        buffer.dones[stop - 1], buffer.timeouts[stop - 1] = True, not episode.terminated
        if episode.interval_ends is not None:
            flags[rows, 0] = USES_MARKS | MARKED * episode.interval_ends
    buffer.full = True
    buffer.append_rows(flags)
    return buffer
