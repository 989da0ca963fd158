"""The on-policy mixin: the rewards that the learner receives, against its base algorithm and known step rewards."""

from copy import deepcopy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import TRPO, MaskablePPO, RecurrentPPO
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import A2C, PPO, SAC
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch.testing import assert_close

from benchmarks import tasks
from sb3_delayed import (
    HCDQN,
    HCPPO,
    HCSAC,
    DelayedReward,
    HCMaskablePPO,
    OffPolicyRedistributionMixin,
    OnPolicyRedistributionMixin,
)
from sb3_delayed.algorithms.rollouts import add_to_rewards
from tests.envs import ScriptedEnv, SignMatchEnv, compute_match_score, get_policy_name, make_pendulum
from tests.test_learning import MisleadingEnv


def make_model(cls, env, policy="MlpPolicy", **options):
    defaults = {"n_steps": 16, "seed": 0, "device": "cpu", "policy_kwargs": {"net_arch": [8]}}
    if issubclass(cls, (PPO, MaskablePPO, RecurrentPPO)):
        defaults |= {"batch_size": 16, "n_epochs": 1}
    return cls(policy, env, **defaults | options)


class RolloutRecorder(BaseCallback):
    """Copies arrays of the rollout buffer at the end of each rollout."""

    def __init__(self, stop_step=None):
        super().__init__()
        self.stop_step, self.rollouts = stop_step, []

    def _on_step(self):
        return self.num_timesteps != self.stop_step

    def _on_rollout_end(self):
        self.rollouts.append(
            deepcopy(
                {name: getattr(self.model.rollout_buffer, name) for name in ("observations", "actions", "rewards")}
            )
        )

    def get_array(self, name):
        return np.concatenate([rollout[name] for rollout in self.rollouts])


def record_rollouts(model, total_timesteps, **options):
    model.learn(total_timesteps, recorder := RolloutRecorder(), **options)
    return recorder


@pytest.mark.parametrize(
    "make_env",
    [
        partial(gym.make, "Pendulum-v1", max_episode_steps=12),
        lambda: VecNormalize(make_vec_env(partial(make_pendulum, 1), 2), clip_reward=0.5),
        tasks.CornersEnv,
    ],
    ids=["dense", "normalized", "sparse"],
)
def test_markov_rewards_give_the_weights_of_ppo(make_env):
    options = {"policy_kwargs": {"net_arch": [8], "optimizer_class": th.optim.AdamW}}  # the plain path is exact
    expected, actual = (make_model(cls, make_env(), **options).learn(400) for cls in (PPO, HCPPO))
    assert actual._labeler.buffer.rewards.any()
    assert_close(actual.policy.state_dict(), expected.policy.state_dict(), atol=0, rtol=0)


def test_changed_rewards_give_the_advantages_that_sb3_computes():
    rng, space = np.random.default_rng(0), spaces.Box(-1, 1)
    actual = RolloutBuffer(9, space, space, gae_lambda=0.8, gamma=0.9, n_envs=3)
    actual.rewards[:], actual.values[:], changes = rng.normal(size=(3, 9, 3))
    actual.episode_starts[:] = rng.random((9, 3)) < 0.3
    expected = deepcopy(actual)
    expected.rewards += changes
    for buffer in (actual, expected):
        buffer.compute_returns_and_advantage(th.ones(3), np.array([True, False, False]))
    add_to_rewards(actual, changes)
    for name in ("rewards", "advantages", "returns"):
        assert getattr(actual, name) == pytest.approx(getattr(expected, name), abs=1e-5)


@pytest.mark.parametrize("history", ["singleton", "gru"])
@pytest.mark.parametrize("detect_prizes", [False, True])
def test_intervals_that_span_rollouts_keep_their_rewards(history, detect_prizes):
    scripts = [[0, 0, 3], [0] * 9 + [-7], [0] * 39 + [11]]
    env = DummyVecEnv([partial(ScriptedEnv, script, terminates=True) for script in scripts])
    model = make_model(HCPPO, env, history=history, detect_prizes=detect_prizes)
    rewards = record_rollouts(model, 3 * 240).get_array("rewards")
    for column, script in zip(rewards.T, scripts, strict=True):
        assert column.reshape(-1, len(script)).sum(1) == pytest.approx(script[-1], abs=1e-3)
    assert detect_prizes or np.count_nonzero(rewards) > 0.9 * rewards.size


def test_the_bootstrap_at_a_time_limit_stays():
    model = make_model(HCPPO, ScriptedEnv([0, 0, 0, 4]), learning_rate=0)
    bootstrap = model.gamma * model.policy.predict_values(th.tensor([[4.0]])).item()
    assert record_rollouts(model, 16).get_array("rewards")[:4, 0] == pytest.approx([1, 1, 1, 1 + bootstrap])


@pytest.mark.parametrize("normalize", [False, True])
def test_open_intervals_get_the_true_step_rewards_once_they_are_learned(normalize):
    env = make_vec_env(lambda: DelayedReward(SignMatchEnv(scale=100), 10), 2)
    env = VecNormalize(env, norm_obs=False) if normalize else env
    model = make_model(HCPPO, env, n_steps=7, batch_size=14, learning_rate=0).learn(600)
    recorder = record_rollouts(model, 28, reset_num_timesteps=False)
    expected = (recorder.get_array("observations") * recorder.get_array("actions").clip(-1, 1))[..., 0]
    scale = 100 / np.sqrt(env.ret_rms.var) if normalize else 100
    assert recorder.get_array("rewards") / scale == pytest.approx(expected, abs=0.1)


def test_the_stored_steps_are_those_of_the_environment_under_vecnormalize():
    model = make_model(HCPPO, VecNormalize(DummyVecEnv([partial(ScriptedEnv, [0, 0, 50])]))).learn(16)
    buffer = model._labeler.buffer
    for array, expected in [
        (buffer.observations, [0, 1, 2]),
        (buffer.next_observations, [1, 2, 3]),
        (buffer.rewards, [0, 0, 50]),
    ]:
        assert array[:15].ravel() == pytest.approx(expected * 5, abs=1e-4)


def test_steps_are_stored_in_order_from_an_environment_that_reuses_its_arrays():
    class ReusingVecEnv(DummyVecEnv):
        def step_wait(self):
            obs, rewards, dones, infos = super().step_wait()
            self.info.update(infos[0])
            self.obs[:], self.dones[:] = obs, dones
            return self.obs, rewards, self.dones, [self.info]

    env = ReusingVecEnv([lambda: DelayedReward(ScriptedEnv([1] * 50, terminates=True), 10)])
    env.obs, env.dones, env.info = np.zeros((1, 1), np.float32), np.zeros(1, bool), {}
    buffer = make_model(HCPPO, env, n_steps=150, batch_size=150).learn(150)._labeler.buffer
    assert buffer.observations[: buffer.pos].ravel().tolist() == list(range(50)) * 3
    assert buffer.dones[: buffer.pos].ravel().tolist() == ([0] * 49 + [1]) * 3
    assert list(buffer.index.recent_lengths) == [10] * 15


@pytest.mark.parametrize(("event", "expected"), [("stop", 3), ("learn", 3), ("evaluate", 2)])
def test_only_complete_intervals_are_fitted(event, expected):
    model = make_model(HCPPO, ScriptedEnv([0] * 11 + [4], terminates=True)).learn(
        16, RolloutRecorder(12 if event == "stop" else None)
    )
    if event == "evaluate":
        evaluate_policy(model, model.env, 1)
    model.learn(32, reset_num_timesteps=event == "learn")
    assert model.redistributor.optimizer_state.linear.reservoir.rows[:, :2].tolist() == [[12, 4]] * expected


@pytest.mark.parametrize(
    ("kind", "action_space"),
    [
        *zip(
            SignMatchEnv.SPACES,
            [spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2), spaces.Box(-3, 5, (2,))] * 3,
            strict=False,
        )
    ],
    ids=SignMatchEnv.SPACES,
)
def test_every_space(kind, action_space):
    env = SignMatchEnv(kind, horizon=8)
    env.action_space = action_space
    env = DelayedReward(gym.wrappers.TransformReward(env, lambda reward: reward + 0.1), 4)
    recorder = record_rollouts(make_model(HCPPO, env, get_policy_name(kind)), 48)
    assert recorder.get_array("rewards").all()


def test_h_learns_a_reward_that_the_linear_term_cannot():
    class WaveEnv(SignMatchEnv):
        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, float(np.cos(6 * action[0])), *rest

    model = make_model(HCPPO, DelayedReward(WaveEnv(), 2), n_steps=256, batch_size=256, learning_rate=0.0)
    recorder = record_rollouts(model.learn(8000), 256)
    expected = np.cos(6 * recorder.get_array("actions").clip(-1, 1))
    assert np.corrcoef(recorder.get_array("rewards").ravel(), expected.ravel())[0, 1] > 0.95


def test_a_loaded_model_resumes_with_its_reward_model(tmp_path):
    make_model(HCPPO, DelayedReward(SignMatchEnv(), 10)).learn(400).save(tmp_path / "model")
    recorder = record_rollouts(HCPPO.load(tmp_path / "model", DelayedReward(SignMatchEnv(), 10)), 16)
    expected = recorder.get_array("observations") * recorder.get_array("actions").clip(-1, 1)
    assert recorder.get_array("rewards") == pytest.approx(expected[..., 0], abs=0.1)


def test_masks_hold_in_training_and_in_predict():
    env = ActionMasker(DelayedReward(SignMatchEnv(discrete=True), 5), lambda env: np.array([False, True]))
    model = make_model(HCMaskablePPO, env)
    recorder = record_rollouts(model, 64)
    assert recorder.get_array("actions").all()
    assert np.count_nonzero(recorder.get_array("rewards")) > 50
    assert not any(model.predict(np.ones(1), action_masks=np.array([True, False]))[0] for _ in range(20))
    assert not record_rollouts(model, 64, use_masking=False).get_array("actions").all()


@pytest.mark.parametrize("base_class", [PPO, MaskablePPO, A2C, TRPO, RecurrentPPO])
def test_the_mixin_learns_where_its_base_algorithm_does_not(base_class):
    def make_env():
        env = DelayedReward(MisleadingEnv(10, 4, horizon=50, discrete=True), 10)
        return ActionMasker(env, lambda env: np.ones(2, bool))

    def train_and_score(cls):
        options = {"gamma": 0.5, "learning_rate": 0.02, "n_steps": 32, "batch_size": 256}
        if base_class is A2C:
            del options["batch_size"]
        if base_class is RecurrentPPO:
            options |= {
                "policy": "MlpLstmPolicy",
                "policy_kwargs": {"net_arch": [], "lstm_hidden_size": 4},
                "learning_rate": 0.05,
            }
        return compute_match_score(make_model(cls, make_vec_env(make_env, 8, seed=0), **options).learn(4000))

    cls = type("Redistributing", (OnPolicyRedistributionMixin, base_class), {})
    assert train_and_score(cls) > 0.5 > train_and_score(base_class)


@pytest.mark.parametrize("bases", [(OnPolicyRedistributionMixin, SAC), (OffPolicyRedistributionMixin, PPO)])
def test_the_wrong_mixin_is_refused(bases):
    with pytest.raises(TypeError, match="both on-policy and off-policy"):
        type("Mismatched", bases, {})


@pytest.mark.parametrize(
    ("cls", "env_id"), [(HCMaskablePPO, "Pendulum-v1"), (HCDQN, "Pendulum-v1"), (HCSAC, "CartPole-v1")]
)
def test_an_unsupported_action_space_names_a_class_that_takes_it(cls, env_id):
    with pytest.raises(AssertionError, match="HCPPO for Box, Discrete"):
        cls("MlpPolicy", env_id)
