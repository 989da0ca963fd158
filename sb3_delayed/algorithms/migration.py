"""The migration of models and replay buffers from format 1."""

import io
import pickle
import pkgutil
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch as th

from sb3_delayed.data.index import BREAK, COLLECTED, MARKED, TRUNCATED, UNSEEN_START, USES_MARKS
from sb3_delayed.data.normalization import get_reward_scale
from sb3_delayed.files import File, load_pickle

POLICY_MODULES = {
    "SAC": "stable_baselines3.sac",
    "TD3": "stable_baselines3.td3",
    "DQN": "stable_baselines3.dqn",
    "TQC": "sb3_contrib.tqc",
    "CrossQ": "sb3_contrib.crossq",
}
#: the present path of each class that a format 1 pickle can name; the old index is read as a namespace
MOVED_CLASSES = {
    "sb3_delayed.buffers.replay:IntervalReplayBuffer": "sb3_delayed:IntervalReplayBuffer",
    "sb3_delayed.buffers.replay:DictIntervalReplayBuffer": "sb3_delayed:DictIntervalReplayBuffer",
    "sb3_delayed.buffers.index:IntervalIndex": "types:SimpleNamespace",
    "sb3_delayed.buffers.payouts:PayoutRecord": "types:SimpleNamespace",
    "sb3_delayed.intervals:BoundaryRule": "types:SimpleNamespace",
} | {
    f"sb3_delayed.networks.policies:{algorithm}{kind}Policy": f"{module}:{kind}Policy"
    for algorithm, module in POLICY_MODULES.items()
    for kind in ("Mlp", "Cnn", "MultiInput")
}


class MigratingUnpickler(pickle.Unpickler):
    """Finds the classes that have moved since format 1."""

    def find_class(self, module: str, name: str) -> Any:
        path = MOVED_CLASSES.get(f"{module}:{name}")
        return super().find_class(module, name) if path is None else pkgutil.resolve_name(path)


def unpickle_attributes(pickles: dict[str, bytes]) -> dict[str, Any]:
    """Return those attributes of a format 1 model that name a class of this package."""
    return {
        key: MigratingUnpickler(io.BytesIO(data)).load() for key, data in pickles.items() if b"sb3_delayed." in data
    }


def migrate_parameters(model: Any, parameters: dict[str, Any]) -> dict[str, Any]:
    """Return ``parameters`` for ``model.set_parameters``, converted if they have the layout of format 1."""
    parameters = dict(parameters)
    if "predictor" in parameters:
        state = parameters["predictor"]
        parameters["predictor"] = {key.replace("payout_moments", "reward_moments"): state[key] for key in state}
    if getattr(model, "redistributor", None) is None or "history_target" not in parameters:
        return parameters

    # H was the whole reward model, on raw observations and in the rewards' own units. The target was never read.
    del parameters["history_target"]
    state, scale = model.redistributor.optimizer_state, vars(model).pop("_share_size", 0.0) or 1.0
    state.step_count = vars(model).pop("_steps_seen", 0)
    state.standardizer.limits[:], state.standardizer.is_frozen = 0, True
    state.network_offset, state.network_weight.value, state.network_step_count = 0.0, 1.0, 1
    network = model.history_model.network
    outputs = {id(parameter) for layer in network.output_layers() for parameter in layer.parameters()}
    state.network_scale = scale if outputs else 1.0
    if "history_model" in parameters:
        names = {name for name, parameter in model.history_model.named_parameters() if id(parameter) in outputs}
        weights = parameters["history_model"]
        parameters["history_model"] = {
            name: weights[name] / scale if name in names else weights[name] for name in weights
        }
    # The moments are those of another loss, and perhaps of another optimizer class.
    parameters["history_model.optimizer"] = model.history_model.optimizer.state_dict()
    parameters["redistributor.optimizer_state"] = state.state_dict()
    return parameters


def adopt_normalization(model: Any) -> None:
    """Copy the statistics of ``VecNormalize`` into the redistributor of a format 1 model that was trained under it."""
    env, state = model.get_vec_normalize_env(), model.redistributor.optimizer_state
    if not model._trained_normalized or env is None:
        return
    model._trained_normalized = False
    state.network_scale *= get_reward_scale(env)
    all_moments = {} if not env.norm_obs else env.obs_rms if isinstance(env.obs_rms, dict) else {...: env.obs_rms}
    for key, columns in state.standardizer.get_columns().items():
        if key in all_moments:
            state.standardizer.limits[columns] = env.clip_obs
            state.standardizer.moments.mean[columns] = th.from_numpy(all_moments[key].mean.ravel())
            state.standardizer.moments.var[columns] = th.from_numpy(all_moments[key].var.ravel() + env.epsilon)


def load_buffer(path: File) -> Any:
    """Load a replay buffer, and convert its index if it is in format 1."""
    buffer = load_pickle(path, MigratingUnpickler)
    old = getattr(buffer, "index", None)
    if not isinstance(old, SimpleNamespace):
        return buffer
    buffer.create_index()
    oldest_row, count = (buffer.pos, buffer.buffer_size) if buffer.full else (0, buffer.pos)
    ends, offsets, ages = (
        np.roll(array.reshape(-1, buffer.n_envs), -oldest_row, axis=0)[:count]
        for array in (old.pays, old.offsets, old.ages)
    )
    rewards = np.roll(buffer.rewards, -oldest_row, axis=0)[:count]
    uses_marks = np.array([rule.flagged for rule in old.rules]) | (ends != (rewards != 0))
    flags = COLLECTED | USES_MARKS * uses_marks | MARKED * ends | BREAK * (ages == 0)
    flags |= TRUNCATED * ((np.roll(buffer.dones, -oldest_row, axis=0)[:count] > 0) & ~ends)
    flags[:1] |= (BREAK | UNSEEN_START) * (offsets[:1] > 0)
    buffer.index.next_row = oldest_row
    buffer.append_rows(flags.astype(np.uint8))
    return buffer
