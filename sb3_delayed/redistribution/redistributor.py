"""``RewardRedistributor``: the reward model's interface for whole episodes."""

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import replace
from typing import Any, Self

import cloudpickle
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.utils import get_device

from sb3_delayed.data.buffers import IntervalReplayBuffer
from sb3_delayed.data.episode import Episode, list_episodes, store_episodes
from sb3_delayed.files import FORMAT_KEY, FORMAT_VERSION, File, check_version, load_pickle, save_pickle
from sb3_delayed.networks.encoder import StepEncoder, make_features_extractor, transpose_images
from sb3_delayed.networks.history import History
from sb3_delayed.networks.history_model import HistoryModel
from sb3_delayed.redistribution.fitting import FitReport, fit_model
from sb3_delayed.redistribution.intervals import get_stored_intervals, write_labels
from sb3_delayed.redistribution.model import RewardModel
from sb3_delayed.validation import check_integer


class RewardRedistributor(RewardModel):
    """
    Learns which steps earned each interval's reward, and redistributes the reward over them.

    :param observation_space: any space that SB3 takes
    :param action_space: any space that SB3 takes
    :param history: H's network: ``"singleton"``, ``"pairwise"``, ``"gru"``, or a subclass of ``HistoryNetwork``
    :param history_kwargs: that network's options
    :param overlap: how many steps before its interval a reward may depend on
    :param seed: for the initial weights and for sampling; the global random generators are not used
    :param device: where H runs
    :param encoder: H's encoder of steps; by default, one with SB3's features extractor for ``observation_space``
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        history: History = "singleton",
        history_kwargs: dict[str, Any] | None = None,
        overlap: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        encoder: StepEncoder | None = None,
    ) -> None:
        for space in (observation_space, action_space):
            parts = space.values() if isinstance(space, spaces.Dict) else [space]
            if any(np.any(getattr(part, "start", 0)) for part in parts):
                raise ValueError(f"{space} has start != 0, which SB3 does not support: shift its values to start at 0.")
        self.observation_space, self.action_space = observation_space, action_space
        self.history, self.history_kwargs = history, history_kwargs
        with th.random.fork_rng(devices=[]):
            th.default_generator.manual_seed(np.random.RandomState(seed).randint(2**31))
            if encoder is None:
                space = transpose_images(observation_space)
                encoder = StepEncoder(space, action_space, make_features_extractor(space))
            history_model = HistoryModel(encoder, history, history_kwargs)
        super().__init__(history_model, check_integer("overlap", overlap, 0), seed, get_device(device))

    def _store_episodes(self, episodes: Iterable[Episode]) -> IntervalReplayBuffer:
        return store_episodes(episodes, self.history_model.encoder.observation_space, self.action_space)

    def fit(self, episodes: Iterable[Episode], progress_bar: bool = False) -> FitReport:
        """
        Fit the model to episodes from scratch, until its error on held-out intervals stops falling.

        :param episodes: ``Episode`` objects, or Minari's ``EpisodeData``
        :param progress_bar: whether to show one, with tqdm
        """
        episodes = list_episodes(episodes)
        report = fit_model(self, self._store_episodes(episodes), progress_bar)
        return replace(report, example_rewards=self.redistribute_rewards(episodes[0]))

    def redistribute_rewards(self, episode: Episode) -> np.ndarray:
        """Return the reward of each of an episode's n steps, as a learner sees them. They sum to the episode's."""
        state = self.optimizer_state
        if not (state.interval_count or state.network_scale or state.selector.end_timing.end_count):
            raise ValueError("This RewardRedistributor has seen no reward interval: call fit(episodes) first.")
        buffer = self._store_episodes([episode])
        buffer.labels = buffer.labels.astype(np.float64)
        if self.redistributes:
            write_labels(self, buffer, get_stored_intervals(buffer, slice(None)))
        return buffer.labels[:, 0]

    def save(self, path: File) -> None:
        """Save the model as a pickle. If the write fails or is interrupted, any previous file stays whole."""
        encoder, names = (
            self.history_model.encoder,
            ("observation_space", "action_space", "history", "history_kwargs", "overlap"),
        )
        state = {
            "options": {name: getattr(self, name) for name in names},
            "encoder": (
                encoder.observation_space,
                self.action_space,
                deepcopy(encoder.features_extractor).cpu(),
                encoder.normalize_images,
            ),
            "network": {name: tensor.cpu() for name, tensor in self.history_model.network.state_dict().items()},
            "fit_state": self.optimizer_state.state_dict(),
            "uses_selection": self.uses_selection,
        }
        save_pickle(path, {FORMAT_KEY: FORMAT_VERSION, "redistributor": cloudpickle.dumps(state)})

    @classmethod
    def load(cls, path: File, seed: int | None = None, device: th.device | str = "auto") -> Self:
        """Load what ``save`` wrote. The file is a pickle: load only files that you trust."""
        contents = load_pickle(path)
        if not (isinstance(contents, dict) and "redistributor" in contents):
            raise ValueError(f"{path} holds no RewardRedistributor: pass a file that RewardRedistributor.save() wrote.")
        check_version(contents[FORMAT_KEY], "RewardRedistributor")
        state = cloudpickle.loads(contents["redistributor"])
        redistributor = cls(**state["options"], seed=seed, device=device, encoder=StepEncoder(*state["encoder"]))
        redistributor.history_model.network.load_state_dict(state["network"])
        redistributor.optimizer_state.load_state_dict(state["fit_state"])
        redistributor.uses_selection = state["uses_selection"]
        return redistributor
