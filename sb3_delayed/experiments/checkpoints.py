"""Single-file checkpoints of a run: progress, model, normalization statistics and replay buffer."""

import gzip
import io
import pickle
import warnings
import zlib
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv


def save_checkpoint(path: Path, model: BaseAlgorithm, progress: dict[str, Any]) -> None:
    """
    Write a checkpoint.

    The replay buffer is often mostly empty, so it is streamed through gzip, with no copy in memory.

    :param path: the file to write
    :param model: the model in training
    :param progress: the elapsed seconds, evaluations, warnings and resume steps so far
    """
    archive, normalizer = io.BytesIO(), model.get_vec_normalize_env()
    model.save(archive)
    statistics = {key: value for key, value in vars(normalizer).items() if key.endswith("_rms")} if normalizer else {}
    with io.BufferedWriter(gzip.open(path, "wb", compresslevel=1)) as file:
        pickle.dump((progress, archive.getvalue(), None, statistics), file)
        if isinstance(model, OffPolicyAlgorithm):
            model.save_replay_buffer(file)


def discard_corrupt_checkpoint(path: Path) -> None:
    """
    Delete a checkpoint, with a warning, if it is truncated or fails gzip's checksum.

    :param path: the checkpoint file, which need not exist
    """
    if not path.exists():
        return
    try:
        with gzip.open(path, "rb") as file:
            if file.seek(0, io.SEEK_END) == 0:  # decompresses the whole file, in constant memory
                raise EOFError("the file is empty")
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        path.unlink()
        warnings.warn(f"The checkpoint was corrupt ({error}), so training restarted from step 0.", stacklevel=2)


def load_checkpoint(
    path: Path, algorithm_class: type[BaseAlgorithm], env: VecEnv, device: str
) -> tuple[BaseAlgorithm, dict[str, Any]]:
    """
    Load a checkpoint that ``save_checkpoint`` wrote.

    :param path: the checkpoint file
    :param algorithm_class: the class of the saved model
    :param env: the environment to resume training in
    :param device: the torch device to load the model on
    :return: the model and the saved progress
    """
    with io.BufferedReader(gzip.open(path, "rb")) as file:
        progress, archive, buffer, statistics = pickle.load(file)  # buffer is None except in files from 0.1.0
        model = algorithm_class.load(io.BytesIO(archive), env, device)
        if isinstance(model, OffPolicyAlgorithm):
            model.load_replay_buffer(io.BytesIO(buffer) if buffer else file)
    if normalizer := model.get_vec_normalize_env():
        vars(normalizer).update(statistics)
    return model, progress
