"""Invalid arguments and files raise errors that state the cause and the fix, and leave the model unchanged."""

import json
import zipfile

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import SAC, HerReplayBuffer
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer, RolloutBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn
from torch.testing import assert_close

from sb3_delayed import HCDQN, HCSAC, HCTD3, HistoryNetwork
from sb3_delayed.baselines import IRCR, RRD, TrajectorySAC
from tests.envs import ScriptedEnv, make_pendulum, make_small_model
from tests.histories import RunningMax
from tests.reference import get_full_batch


class CustomBuffer(ReplayBuffer):
    pass


class WrongShape(HistoryNetwork):
    def __init__(self, step_dim):
        super().__init__(step_dim)
        self.layer = nn.Linear(step_dim, 2)

    def forward(self, steps):
        return self.layer(steps)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"history": "lstm"}, "history 'lstm'. Use one of: gru, pairwise, singleton, or a subclass"),
        ({"history": "GRU"}, "Did you mean 'gru'"),
        ({"history": "nowhere.Net"}, "cannot import 'nowhere.Net'"),
        ({"history_kwargs": {"k": 3}}, "{'k': 3}.*net_arch"),
        ({"history": "pairwise", "history_kwargs": {"k": -1}}, "k must be an integer >= 0, got -1"),
        ({"reg_coef": -0.5}, "reg_coef must be a finite number >= 0, got -0.5"),
        ({"reg_coef": "5e-2"}, "reg_coef.*'5e-2'.*!!float"),
        ({"objective": "eq8"}, "objective 'eq8'.*paper, spread"),
        ({"detect_prizes": "no"}, "detect_prizes must be True or False, got 'no'"),
        ({"overlap": 1.5}, "overlap must be an integer >= 0, got 1.5"),
        ({"replay_buffer_class": HerReplayBuffer}, "HerReplayBuffer.*plain SB3"),
        ({"replay_buffer_class": RolloutBuffer}, "RolloutBuffer is not a ReplayBuffer.*IntervalReplayBuffer"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        make_small_model(HCSAC, make_pendulum(), **options)


@pytest.mark.parametrize(
    ("cls", "env", "message"),
    [(HCSAC, "CartPole-v1", r"(?s)Discrete\(2\).*HCDQN"), (HCDQN, "Pendulum-v1", r"(?s)Box\(-2.0.*HCSAC")],
)
def test_unsupported_action_space_raises(cls, env, message):
    with pytest.raises(AssertionError, match=message):
        make_small_model(cls, env)


@pytest.mark.parametrize("buffer_class", [NStepReplayBuffer, CustomBuffer])
def test_sb3_buffer_classes_are_converted(buffer_class):
    buffer = make_small_model(HCSAC, make_pendulum(), replay_buffer_class=buffer_class).learn(35).replay_buffer
    assert isinstance(buffer, buffer_class)
    assert get_full_batch(buffer).histories.has_reward.sum() == 23 + 10


def test_sb3_buffer_files_are_converted(tmp_path):
    make_small_model(SAC, make_pendulum()).learn(12).save_replay_buffer(tmp_path / "buffer")
    model = make_small_model(HCSAC, make_pendulum())
    model.load_replay_buffer(tmp_path / "buffer")
    assert get_full_batch(model.replay_buffer).histories.has_reward.flatten().tolist() == [1] * 10 + [0] * 2


@pytest.mark.parametrize("stepwise", [False, True])
def test_wrong_history_output_shape_raises(stepwise, monkeypatch):
    monkeypatch.setattr(WrongShape, "stepwise", stepwise)
    with pytest.raises(ValueError, match=r"WrongShape.forward\(\) returned the shape"):
        make_small_model(HCSAC, make_pendulum(), history=WrongShape).learn(32)


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (HCSAC, {}, "NaN or infinite"),
        (HCTD3, {}, "NaN or infinite"),
        (HCSAC, {"objective": "paper"}, "=nan is not finite at num_timesteps=31"),
        (HCTD3, {"objective": "paper"}, "=nan is not finite at num_timesteps=31"),
        (RRD, {}, "=nan is not finite at num_timesteps=31"),
    ],
)
def test_nan_observation_raises(cls, options, message):
    env = gym.wrappers.TransformObservation(ScriptedEnv([0, 1] * 5), lambda obs: np.where(obs == 3, np.nan, obs), None)
    with pytest.raises(ValueError, match=f"{message}.*VecCheckNan"):
        make_small_model(cls, env, **options).learn(31)


def test_nan_reward_raises():
    model = make_small_model(HCSAC, ScriptedEnv([0, 1, np.nan]))
    with pytest.raises(ValueError, match=r"reward nan.*finite"):
        model.learn(5)
    assert model.replay_buffer.size() == 2


@pytest.mark.parametrize(
    ("cls", "options"), [(HCSAC, {}), (HCSAC, {"objective": "paper"}), (IRCR, {}), (RRD, {}), (TrajectorySAC, {})]
)
def test_interval_longer_than_the_buffer_trains(cls, options):
    model = make_small_model(cls, ScriptedEnv([0] * 34 + [1], terminates=True), buffer_size=20, **options)
    before = model.policy.parameters_to_vector()
    after = model.learn(40).policy.parameters_to_vector()
    assert np.isfinite(after).all()
    assert (after != before).any()


@pytest.mark.parametrize(
    ("make_model", "message"),
    [
        (lambda: make_small_model(HCSAC, make_vec_env(make_pendulum, 2)), "n_envs=2.*has 1"),
        (lambda: make_small_model(HCSAC, ScriptedEnv([1])), "same wrapped environment"),
    ],
)
def test_incompatible_buffer_raises_and_keeps_the_current_one(make_model, message, tmp_path):
    make_model().learn(10).save_replay_buffer(tmp_path / "buffer")
    model = make_small_model(HCSAC, make_pendulum()).learn(7)
    before = get_full_batch(model.replay_buffer).observations.tolist()
    with pytest.raises(ValueError, match=message):
        model.load_replay_buffer(tmp_path / "buffer")
    assert get_full_batch(model.replay_buffer).observations.tolist() == before


def test_newer_format_raises(tmp_path, monkeypatch):
    model = make_small_model(HCSAC, make_pendulum()).learn(7)
    with monkeypatch.context() as patch:
        for module in ("algorithms.serialization", "data.storage"):
            patch.setattr(f"sb3_delayed.{module}.FORMAT_VERSION", 99)
        model.save(tmp_path / "model")
        model.save_replay_buffer(tmp_path / "buffer")
    with zipfile.ZipFile(tmp_path / "model.zip") as archive:
        assert json.loads(archive.read("data"))["sb3_delayed_format"] == {"version": 99, "algorithm": "HCSAC"}
    for load, name in [(HCSAC.load, "model"), (model.load_replay_buffer, "buffer")]:
        with pytest.raises(ValueError, match=r"format 99.*upgrade sb3_delayed"):
            load(tmp_path / name)
    assert model.replay_buffer.size() == 7


def test_sac_file_raises_and_loads_with_set_parameters(tmp_path):
    plain = make_small_model(SAC, make_pendulum()).learn(35)
    plain.save(tmp_path / "sac")
    with pytest.raises(ValueError, match=r"not saved by HCSAC.*set_parameters"):
        HCSAC.load(tmp_path / "sac")
    model = make_small_model(HCSAC, make_pendulum(), seed=1)
    model.set_parameters(tmp_path / "sac", exact_match=False)
    assert_close(model.policy.state_dict(), plain.policy.state_dict())
    assert (model.learn(35).policy.parameters_to_vector() != plain.policy.parameters_to_vector()).any()


@pytest.mark.parametrize("cls", [HCTD3, RRD])
def test_file_of_another_algorithm_raises(cls, tmp_path):
    make_small_model(cls, make_pendulum()).save(tmp_path / "model")
    with pytest.raises(ValueError, match=f"use {cls.__name__}.load"):
        HCSAC.load(tmp_path / "model")


@pytest.mark.parametrize(
    ("key", "trained", "given"), [("history", "gru", "pairwise"), ("objective", "spread", "paper")]
)
def test_loading_with_another_history_or_objective_raises(key, trained, given, tmp_path):
    make_small_model(HCSAC, make_pendulum(), **{key: trained}).save(tmp_path / "model")
    with pytest.raises(ValueError, match=f"{key}='{trained}', not '{given}'"):
        HCSAC.load(tmp_path / "model", **{key: given})


@pytest.mark.parametrize(
    ("cls", "trained", "given"),
    [
        (HCSAC, {}, {"history": RunningMax}),
        (HCSAC, {}, {"history": "tests.histories.RunningMax"}),
        (HCSAC, {"history": RunningMax}, {"history": "gru"}),
        (HCSAC, {"history": "pairwise"}, {"history_kwargs": {"k": 3}}),
        (TrajectorySAC, {}, {"history_kwargs": {"hidden_size": 4}}),
        (RRD, {}, {"reward_net_arch": [4]}),
    ],
)
def test_loading_into_another_network_raises(cls, trained, given, tmp_path):
    model = make_small_model(cls, make_pendulum(), **trained)
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match=r"do not fit the networks.*Leave out any argument"):
        cls.load(tmp_path / "model", **given)
    assert_close(cls.load(tmp_path / "model").policy.state_dict(), model.policy.state_dict())


def test_paper_credit_without_vecnormalize_raises(tmp_path):
    make_small_model(HCSAC, VecNormalize(make_vec_env(make_pendulum)), objective="paper").learn(32).save(
        tmp_path / "model"
    )
    with pytest.raises(ValueError, match=r"VecNormalize\.load"):
        HCSAC.load(tmp_path / "model").credit(np.zeros((2, 3)), np.zeros((1, 1)))


def test_redistributed_credit_does_not_need_vecnormalize(tmp_path):
    model = make_small_model(HCSAC, VecNormalize(make_vec_env(make_pendulum)), detect_prizes=False).learn(60)
    model.save(tmp_path / "model")
    interval = np.eye(3), np.ones((2, 1))
    assert model.credit(*interval).all()
    assert HCSAC.load(tmp_path / "model").credit(*interval) == pytest.approx(model.credit(*interval))
