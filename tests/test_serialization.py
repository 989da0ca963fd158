"""Saving and loading of models, policies and buffers: round trips, released formats and damaged files."""

import base64
import json
import os
import pickle
import signal
import sys
import zipfile
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.vec_env import VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

from sb3_delayed import HCDQN, HCSAC, HCTD3, DelayedReward, RewardRedistributor
from sb3_delayed.data.index import END
from sb3_delayed.registry import ALGORITHMS
from tests.envs import SignMatchEnv, make_pendulum, make_small_model
from tests.fixtures.make import (
    EPISODE,
    OBSERVATIONS,
    compute_fingerprint,
    compute_outputs,
    get_weights,
    make_env,
    make_trained_model,
    make_untrained_model,
    write_fixtures,
)
from tests.histories import RunningMax
from tests.reference import get_full_batch, get_stored_indices

RELEASED_MODELS = sorted(Path(__file__).parent.glob("fixtures/format_*/*.zip"))
OPTIONS_DIRECTORY = Path(__file__).parent / "fixtures/format_1/options"
TRAJECTORY_POLICY_MODULE = b"sb3_delayed.baselines.trajectory_critic"
OPTION_CASES = json.loads((OPTIONS_DIRECTORY / "expected.json").read_text())


def assert_every_network_changed(weights, initial_weights):
    """Guard a comparison of weights against passing because nothing was trained."""
    names = [name for name in weights if "optimizer" not in name and "target" not in name]
    assert "policy" in names
    for name in names:
        changes = [(tensor - initial_weights[name][key]).abs().max() for key, tensor in weights[name].items()]
        assert max(changes) > 1e-4, name  # Polyak averaging of equal weights changes their rounding


def assert_resumes_training(model):
    before = model.policy.parameters_to_vector()
    after = model.learn(16, reset_num_timesteps=False).policy.parameters_to_vector()
    assert np.isfinite(after).all()
    assert (after != before).any()


@pytest.mark.parametrize("name", ALGORITHMS)
def test_model_round_trip_without_an_environment(name, tmp_path):
    model = make_trained_model(name)
    model.save(tmp_path / "model")
    loaded = ALGORITHMS[name].load(tmp_path / "model")
    assert_close(get_weights(loaded), get_weights(model), atol=0, rtol=0)
    assert compute_outputs(loaded) == compute_outputs(model)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_the_same_seed_gives_the_same_weights(name):
    first, second = make_trained_model(name), make_trained_model(name)
    assert_close(get_weights(first), get_weights(second), atol=0, rtol=0)
    assert_every_network_changed(get_weights(first), get_weights(make_untrained_model(name)))


@pytest.mark.parametrize("name", ALGORITHMS)
def test_policy_round_trip(name, tmp_path):
    policy = make_trained_model(name).policy
    policy.save(tmp_path / "policy")
    assert_close(type(policy).load(tmp_path / "policy").state_dict(), policy.state_dict())


@pytest.mark.parametrize("path", RELEASED_MODELS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_files_of_every_released_format(path):
    model = ALGORITHMS[path.stem].load(path, make_env(path.stem))
    expected = json.loads(path.with_name("expected.json").read_text())[path.stem]
    if path.parent.name != "format_1":
        assert_close(compute_outputs(model), expected, atol=1e-4, rtol=0)
    elif getattr(model, "objective", None) == "spread":  # the migration rescales H and drops its target network
        actual = compute_fingerprint(model)
        assert [*actual[:3], actual[-1]] == pytest.approx([*expected[:3], expected[-1]], abs=1e-4)
    else:
        assert compute_fingerprint(model) == pytest.approx(expected, abs=1e-4)
    assert_resumes_training(model)


@pytest.mark.parametrize("name", ["hcsac", "hctqc", "hcdqn"])
def test_format_1_credit_is_that_of_the_saved_history_network(name):
    path = Path(__file__).parent / f"fixtures/format_1/{name}.zip"
    model = ALGORITHMS[name].load(path)
    network, saved = deepcopy(model.history_model), load_from_zip_file(path, False)[1]
    network.load_state_dict(saved["history_model"])
    actions = th.eye(2) if name == "hcdqn" else th.tensor([[0.5], [-1]])
    steps = th.nn.functional.pad(th.cat([th.from_numpy(OBSERVATIONS[:2]), actions], 1), (0, 0, model.overlap, 0))
    expected = np.diff(network.network(steps[None])[0].detach(), prepend=0)[model.overlap :]
    assert compute_outputs(model)["credit"] == pytest.approx(expected, abs=1e-5)


def make_option_env(name):
    """Return the environment that the model ``name`` in ``OPTIONS_DIRECTORY`` was trained on."""
    case = OPTION_CASES[name]

    def make_single_env():
        env = SignMatchEnv(horizon=11, scale=3.0, discrete=case["algorithm"] == "hcdqn")
        if case["observations"] == "dict":
            space = ALGORITHMS[case["algorithm"]].load(OPTIONS_DIRECTORY / f"{name}.zip").observation_space
            env = gym.wrappers.TransformObservation(env, lambda x: {"a": x, "b": 3 * x + 1}, space)
        return DelayedReward(env, 4)

    env = make_vec_env(make_single_env, case["n_envs"], seed=0)
    if case["observations"] == "normalized":
        return VecNormalize.load(OPTIONS_DIRECTORY / f"{name}_statistics.pkl", env)
    return env


def assert_matches_option_case(model, case):
    x = np.float32([[-1], [0.3], [1], [-0.5]])
    obs = {"a": x, "b": 3 * x + 1} if case["observations"] == "dict" else x
    assert {key: getattr(model, key) for key in case["options"]} == case["options"]
    assert model.predict(obs, deterministic=True)[0].flatten() == pytest.approx(case["actions"], abs=1e-5)
    if "credit" in case:
        actions = [0, 1, 1] if isinstance(model, HCDQN) else np.float32([[0.5], [-1], [0.2]])
        assert model.credit(obs, actions) == pytest.approx(case["credit"], abs=1e-5)


@pytest.mark.parametrize("route", ["load", "set_env", "resave", "resave_then_set_env"])
@pytest.mark.parametrize("name", OPTION_CASES)
def test_format_1_models_keep_their_options_and_outputs(name, route, tmp_path):
    case, path = OPTION_CASES[name], OPTIONS_DIRECTORY / f"{name}.zip"
    cls, env = ALGORITHMS[case["algorithm"]], make_option_env(name)
    initial_env = None if route.endswith("set_env") else env
    model = cls.load(path, initial_env)
    if route.startswith("resave"):
        model.save(tmp_path / "model")
        assert b"sb3_delayed." not in read_attributes(tmp_path / "model.zip").replace(TRAJECTORY_POLICY_MODULE, b"")
        model = cls.load(tmp_path / "model", initial_env)
    if initial_env is None:
        model.set_env(env)
    assert_matches_option_case(model, case)
    if "buffer" in case:
        model.load_replay_buffer(OPTIONS_DIRECTORY / f"{name}_buffer.pkl")
    assert_resumes_training(model)


@pytest.mark.parametrize("resaves", [False, True])
@pytest.mark.parametrize("name", [name for name, case in OPTION_CASES.items() if "buffer" in case])
def test_format_1_buffers_keep_their_intervals(name, resaves, tmp_path):
    case = OPTION_CASES[name]
    model = ALGORITHMS[case["algorithm"]].load(OPTIONS_DIRECTORY / f"{name}.zip", make_option_env(name))
    model.load_replay_buffer(OPTIONS_DIRECTORY / f"{name}_buffer.pkl")
    if resaves:
        model.save_replay_buffer(tmp_path / "buffer")
        assert b"sb3_delayed." not in (tmp_path / "buffer.pkl").read_bytes()
        model.load_replay_buffer(tmp_path / "buffer")
    buffer, indices = model.replay_buffer, get_stored_indices(model.replay_buffer)
    flat = buffer.index.to_flat(indices[buffer.index.has_history(indices)])
    assert case["buffer"] == {
        "pos": buffer.pos,
        "full": buffer.full,
        "flat_indices": flat.tolist(),
        "offsets": buffer.index.offsets[flat].tolist(),
        "interval_ends": (buffer.index.flags[flat] & END > 0).tolist(),
        "rewards": buffer.rewards.take(flat).tolist(),
    }


def read_attributes(path):
    """Return a saved model's attributes as bytes: the JSON, and each pickle in it."""
    with zipfile.ZipFile(path) as archive:
        data = archive.read("data")
    items = [item for item in json.loads(data).values() if isinstance(item, dict) and ":serialized:" in item]
    return data + b"".join(base64.b64decode(item[":serialized:"]) for item in items)


def test_new_fixtures_name_no_internal_class_and_record_credit(tmp_path):
    write_fixtures(tmp_path / "fixtures")
    for name in ALGORITHMS:
        attributes = read_attributes(tmp_path / f"fixtures/{name}.zip")
        assert b"sb3_delayed." not in attributes.replace(TRAJECTORY_POLICY_MODULE, b""), name
    assert b"sb3_delayed." not in (tmp_path / "fixtures/buffer.pkl").read_bytes()
    expected = json.loads((tmp_path / "fixtures/expected.json").read_text())
    assert all(any(expected[name]["credit"]) for name in ALGORITHMS if name.startswith("hc") and name != "hcppo")


class Interruption:
    """Calls ``interrupt`` when it is pickled."""

    def __init__(self, interrupt):
        self.interrupt = interrupt

    def __reduce__(self):
        self.interrupt()


def save_with_interruption(model, method, path, interrupt, monkeypatch):
    """Call ``interrupt`` after part of the file has been written."""
    if method == "save":
        monkeypatch.setattr(th, "save", lambda *args, **kwargs: interrupt())
    else:
        model.replay_buffer.attachments = [bytes(2**20), Interruption(interrupt)]
    getattr(model, method)(path)


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("method", ["save", "save_replay_buffer"])
def test_failed_save_keeps_the_previous_file_and_leaves_no_other(method, error, tmp_path, monkeypatch):
    model, path = make_small_model(HCSAC, make_pendulum()).learn(7), tmp_path / "saved.file"
    getattr(model, method)(path)
    expected = path.read_bytes()
    with pytest.raises(error):
        save_with_interruption(model.learn(7), method, path, Mock(side_effect=error), monkeypatch)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == {path: expected}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["save", "save_replay_buffer"])
def test_killed_save_keeps_the_previous_file(method, tmp_path, monkeypatch):
    model, path = make_small_model(HCSAC, make_pendulum()).learn(7), tmp_path / "saved.file"
    getattr(model, method)(path)
    expected = path.read_bytes()
    if (pid := os.fork()) == 0:
        try:
            save_with_interruption(model, method, path, lambda: signal.raise_signal(signal.SIGKILL), monkeypatch)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
    assert path.read_bytes() == expected


def generate_damaged_copies(data, count):
    """Yield truncations and single-byte changes: ``count`` anywhere, and as many in the last 600 bytes."""
    rng = np.random.default_rng(0)
    for position in [0, len(data) - 1, *rng.integers(len(data), size=count), *len(data) - rng.integers(1, 600, count)]:
        yield data[:position]
        yield data[:position] + bytes([data[position] ^ rng.integers(1, 256)]) + data[position + 1 :]


@pytest.mark.parametrize("kind", ["model", "buffer"])
def test_damaged_file_raises_or_loads_identical_contents(kind, tmp_path):
    model, path = make_trained_model("hcsac"), tmp_path / "saved.file"
    (model.save if kind == "model" else model.save_replay_buffer)(path)

    def load_contents():
        if kind == "model":
            loaded = HCSAC.load(path)
            assert_close(get_weights(loaded), get_weights(model), atol=0, rtol=0)
            return compute_outputs(loaded), loaded.num_timesteps, loaded.log_ent_coef.item()
        model.load_replay_buffer(path)
        return pickle.dumps(model.replay_buffer)

    expected, error_count = load_contents(), 0
    for data in generate_damaged_copies(path.read_bytes(), 30):
        path.write_bytes(data)
        try:
            assert load_contents() == expected
        except ValueError as error:
            assert "is corrupt" in str(error)
            error_count += 1
    assert error_count > 60


@pytest.mark.parametrize(
    "directory", sorted({path.parent for path in RELEASED_MODELS}), ids=lambda directory: directory.name
)
def test_buffers_of_every_released_format(directory):
    model = HCSAC.load(directory / "hcsac.zip", make_env("hcsac"))
    model.load_replay_buffer(directory / "buffer.pkl")
    batch = get_full_batch(model.replay_buffer)
    rewards = np.reshape((batch.observations * batch.actions).tolist(), (-1, 4))
    assert batch.histories.interval_rewards.numpy().reshape(-1, 4) == pytest.approx(
        rewards.sum(1, keepdims=True).repeat(4, 1), abs=1e-5
    )
    assert model.learn(8, reset_num_timesteps=False).replay_buffer.size() == 48


def test_model_with_incompatible_bytecode():
    """Python 3.11 saved it, with a copy of ``RunningMax`` from ``__main__`` and a lambda for its rate."""
    path = Path(__file__).parent / "fixtures/python_3_11.zip"
    with pytest.raises(ValueError, match=r"Python 3\.11.*load\(path, history=\.\.\., learning_rate=\.\.\.\)"):
        HCSAC.load(path)
    with pytest.raises(ValueError, match=r"load\(path, learning_rate=\.\.\.\)"):
        HCSAC.load(path, history=RunningMax)
    given, saved = {"history": RunningMax, "learning_rate": lambda _: 0.125}, load_from_zip_file(path, False)[1]
    for options in (given, {"custom_objects": given}):
        model = HCSAC.load(path, make_env("hcsac"), **options)
        for name in ("policy", "actor.optimizer", "critic.optimizer", "ent_coef_optimizer", "history_model"):
            assert_close(get_weights(model)[name], saved[name].get("state", saved[name]), atol=0, rtol=0)
        assert model.learn(8, reset_num_timesteps=False).actor.optimizer.param_groups[0]["lr"] == 0.125


def test_model_with_compatible_bytecode(tmp_path):
    make_small_model(HCSAC, make_pendulum(), learning_rate=lambda remaining: remaining / 4).save(tmp_path / "model")
    assert HCSAC.load(tmp_path / "model").lr_schedule(0.5) == 0.125


def test_every_algorithm_has_a_fixture():
    assert {path.stem for path in RELEASED_MODELS} == set(ALGORITHMS)


@pytest.mark.parametrize("objective", ["spread", "paper"])
@pytest.mark.parametrize("cls", [HCSAC, HCTD3])
def test_loaded_and_original_models_train_identically(cls, objective, tmp_path):
    options = {"history": RunningMax, "history_kwargs": {"width": 3}, "overlap": 2, "n_steps": 2, "reg_coef": 0.3}
    model = make_small_model(cls, make_pendulum(), objective=objective, **options).learn(41)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = cls.load(tmp_path / "model", make_pendulum())
    loaded.load_replay_buffer(tmp_path / "buffer")
    loaded.set_logger(model.logger)
    saved_weights = deepcopy(get_weights(model))
    for each in (model, loaded):
        each.set_random_seed(5)
        each.train(4, 32)
    assert_close(get_weights(loaded), get_weights(model))
    assert_every_network_changed(get_weights(loaded), saved_weights)


@pytest.mark.parametrize("name", [name for name, cls in ALGORITHMS.items() if not issubclass(cls, PPO)])
@pytest.mark.parametrize("copy", [deepcopy, lambda model: cloudpickle.loads(cloudpickle.dumps(model))])
def test_copy_trains_independently(name, copy):
    model = make_trained_model(name)
    before, copied = deepcopy(get_weights(model)), copy(model)
    copied.learn(16, reset_num_timesteps=False)
    assert_close(get_weights(model), before, atol=0, rtol=0)
    assert (copied.policy.parameters_to_vector() != model.policy.parameters_to_vector()).any()


@pytest.mark.parametrize("path", ["tests.histories.RunningMax", "tests.histories:RunningMax"])
def test_history_given_by_import_path(path, tmp_path):
    make_small_model(HCSAC, make_pendulum(), history=path).save(tmp_path / "model")
    assert type(HCSAC.load(tmp_path / "model").history_model.network) is RunningMax


@pytest.mark.parametrize("path", ["moved.Best", "tests.histories:RunningMax"])
def test_history_with_a_changed_import_path(path, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "moved", SimpleNamespace(Best=RunningMax))
    model = make_small_model(HCSAC, make_pendulum(), history="tests.histories.RunningMax").learn(35)
    model.save(tmp_path / "model")
    assert_close(get_weights(HCSAC.load(tmp_path / "model", history=path)), get_weights(model), atol=0, rtol=0)


def test_callbacks_and_tensorboard(tmp_path):
    checkpoints = CheckpointCallback(40, tmp_path, "run", save_replay_buffer=True)
    evaluations = EvalCallback(Monitor(make_pendulum()), n_eval_episodes=1, eval_freq=40, best_model_save_path=tmp_path)
    model = make_small_model(HCSAC, make_pendulum(), tensorboard_log=tmp_path / "board")
    model.learn(92, [checkpoints, evaluations], log_interval=1)
    resumed = HCSAC.load(tmp_path / "run_80_steps", make_pendulum())
    resumed.load_replay_buffer(tmp_path / "run_replay_buffer_80_steps")
    assert (resumed.num_timesteps, resumed.replay_buffer.size()) == (80, 79)
    assert HCSAC.load(tmp_path / "best_model").num_timesteps in (40, 80)

    model.logger.close()
    events = EventAccumulator(str(tmp_path / "board/HCSAC_1")).Reload()
    names = "actor_loss critic_loss ent_coef ent_coef_loss learning_rate history_loss"
    assert {f"train/{name}" for name in names.split()} <= set(events.Tags()["scalars"])
    assert events.Scalars("rollout/interval_len_mean")[-1].value == pytest.approx(23 / 5)


@pytest.mark.parametrize("name", ["hcsac", "hctd3", "hctqc", "hccrossq", "hcdqn"])
def test_exporting_the_actor(name):
    class Deterministic(th.nn.Module):
        def __init__(self, policy):
            super().__init__()
            self.policy = policy

        def forward(self, obs):
            return self.policy(obs, deterministic=True)

    model, obs = make_trained_model(name), th.from_numpy(OBSERVATIONS)
    expected = model.predict(OBSERVATIONS, deterministic=True)[0]
    exported = th.export.export(Deterministic(model.policy), (obs * 0,)).module()
    assert exported(obs).detach().numpy() == pytest.approx(expected, abs=1e-6)


def test_the_critic_is_c_and_takes_two_arguments():
    model, obs = make_trained_model("hcsac"), th.from_numpy(OBSERVATIONS)
    assert_close(model.critic(obs, -obs), tuple(network(th.cat([obs, -obs], 1)) for network in model.critic.q_networks))


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parent.glob("fixtures/format_*/redistributor.pkl")), ids=lambda path: path.parent.name
)
def test_redistributors_of_every_released_format(path):
    expected = json.loads(path.with_name("expected.json").read_text())["redistributor"]
    assert expected != EPISODE.rewards.tolist()
    assert RewardRedistributor.load(path).redistribute_rewards(EPISODE) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parent.glob("fixtures/format_*/tagged_buffer.pkl")), ids=lambda path: path.parent.name
)
def test_tagged_buffers_of_every_released_format(path):
    model = make_small_model(HCSAC, SignMatchEnv())
    model.load_replay_buffer(path)
    model.add_reward(29, 5.0)  # the newest of 30 steps, in a ring of 20
    assert (model.replay_buffer.rewards[9, 0], model.replay_buffer.index.waiting_row_count) == (5, 3)
