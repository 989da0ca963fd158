"""RUDDER, and the behaviour that it shares with LIRPG."""

import inspect

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.envs import FakeImageEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_delayed import DelayedReward
from sb3_delayed.baselines.lirpg import LIRPG
from sb3_delayed.baselines.return_predictor import ReturnPredictor, compute_prediction_loss
from sb3_delayed.baselines.rudder import RUDDER, redistribute_rewards
from sb3_delayed.networks.moments import RunningMoments

SMALL_OPTIONS = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "seed": 0}
parametrize_algorithm = pytest.mark.parametrize("algorithm", [RUDDER, LIRPG])


class ScriptedRewardEnv(gym.Env):
    """Returns ``rewards`` for any actions, and observes the step count. ``ends`` lists the marked steps."""

    observation_space = spaces.Box(0, 100, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, rewards, ends=None, terminates=True):
        self.rewards, self.ends, self.terminates = rewards, ends, terminates

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        reward, info = self.rewards[self.t], {"interval_end": True} if self.t in (self.ends or ()) else {}
        if self.ends is not None and self.t == 0:
            info.setdefault("interval_end", False)
        self.t += 1
        last = self.t == len(self.rewards)
        return np.array([self.t], np.float32), reward, last and self.terminates, last and not self.terminates, info


class CueMatchEnv(gym.Env):
    """Ten steps, each worth 1 if the action matches a random cue. A random policy scores 5."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.sample_cue(), {}

    def sample_cue(self):
        self.cue = self.np_random.integers(2)
        return np.array([2 * self.cue - 1], np.float32)

    def step(self, action):
        self.t += 1
        reward = float(action == self.cue)
        return self.sample_cue(), reward, self.t == 10, False, {}


class RandomObservationEnv(gym.Env):
    """Random observations from any space, and a reward when the time limit of five steps is reached."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        self.t = 0
        self.observation_space.seed(seed or 0)
        return self.observation_space.sample(), {}

    def step(self, action):
        self.t += 1
        return self.observation_space.sample(), float(self.t == 5), False, self.t == 5, {}


class StopAt(BaseCallback):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def _on_step(self):
        return self.n_calls < self.step


def make_delayed_cue_envs(n_envs=8):
    def make_env():
        # Without the info, the dense reward is unavailable and the boundaries come from the default rule.
        env = DelayedReward(CueMatchEnv(), interval=None)
        step = env.step
        env.step = lambda action: (*step(action)[:4], {})
        return Monitor(env)

    return DummyVecEnv([make_env] * n_envs)


def collect_training_rewards(model, n_rollouts):
    """Return the rewards that PPO trains on over the next rollouts, ``(time, envs)``."""
    rewards = []
    for _ in range(n_rollouts):
        model.learn(1, reset_num_timesteps=False)
        rewards.append(model.rollout_buffer.rewards.copy())
    return np.concatenate(rewards)


def get_stored_intervals(model):
    """Return the step counts and reward of each interval stored from a ``ScriptedRewardEnv``."""
    return [(steps[:, 0].tolist(), interval_reward) for steps, interval_reward in model._interval_buffer]


def test_loss_matches_known_values():
    predictions = th.tensor([[1.0, 2.0, 5.0], [0.0, 3.0, 99.0]])
    losses = compute_prediction_loss(predictions, th.tensor([4.0, 1.0]), th.tensor([3, 2]), aux_coef=0.5)
    assert losses.tolist() == pytest.approx([1 + 0.5 * (9 + 4 + 1) / 3, 4 + 0.5 * (1 + 4) / 2])


def test_batched_predictor_matches_one_prefix_at_a_time():
    th.manual_seed(0)
    predictor = ReturnPredictor(2, 1, 8, use_states=True)
    th.nn.init.normal_(predictor.head.weight)
    intervals, interval_rewards = [th.randn(length, 5) for length in (5, 1, 7, 20, 4)], th.randn(5) * 3 + 10
    predictor.reward_moments.update(interval_rewards[:, None])
    expected_predictions = [
        th.stack([predictor.predict([x[: t + 1]])[0][-1] for t in range(len(x))]) for x in intervals
    ]
    th.testing.assert_close(predictor.predict(intervals), expected_predictions)
    errors = [
        (row - interval_reward) ** 2 / interval_rewards.var(correction=0)
        for row, interval_reward in zip(expected_predictions, interval_rewards, strict=True)
    ]
    expected = np.mean([error[-1] + 0.5 * error.mean() for error in errors])
    assert predictor.compute_loss(intervals, interval_rewards, 0.5).item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("use_states", [True, False])
def test_states_after_the_first_are_read_only_on_request(use_states):
    th.manual_seed(0)
    predictor, steps = ReturnPredictor(2, 1, 8, use_states), th.zeros(3, 4, 5)
    th.nn.init.normal_(predictor.head.weight)
    steps[1, 0, :2] = steps[2, 1, :2] = 1
    plain, first_changed, second_changed = predictor(steps)
    assert not th.allclose(plain, first_changed)
    assert th.allclose(plain, second_changed) != use_states


def test_running_moments_match_those_of_all_rows():
    rows, moments = th.arange(30.0).view(10, 3) ** 2, RunningMoments(3)
    for part in rows.split([1, 6, 3]):
        moments.update(part)
    th.testing.assert_close((moments.mean, moments.std), (rows.mean(0), rows.std(0, correction=0)))


@pytest.mark.parametrize(
    ("n_steps", "remaining_reward", "expected"),
    [(3, 10, [3, 5, 2]), (3, None, [1, 3, 0]), (2, None, [3, 0]), (2, 9, [6, 3])],
)
def test_redistribution_matches_known_values(n_steps, remaining_reward, expected):
    assert redistribute_rewards(np.array([1.0, 4.0, 4.0]), n_steps, remaining_reward).tolist() == expected


def test_ppo_trains_on_the_redistribution():
    model = RUDDER("MlpPolicy", ScriptedRewardEnv([0, 0, 6, 0, 0, 0, 0, -2]), gamma=1, gae_lambda=1, **SMALL_OPTIONS)
    rewards = collect_training_rewards(model, 2)[8:, 0]
    expected = []
    for steps, interval_reward in list(model._interval_buffer)[-2:]:
        predicted = [0, *model.predictor.predict([steps])[0].tolist()]
        expected += [
            predicted[t + 1] - predicted[t] + (interval_reward - predicted[-1]) / len(steps) for t in range(len(steps))
        ]
    assert rewards == pytest.approx(expected, abs=1e-5)
    assert model.rollout_buffer.returns[:, 0] == pytest.approx(np.cumsum(expected[::-1])[::-1], abs=1e-5)


def test_staggered_intervals_across_rollouts_conserve_their_rewards():
    scripts = [[0, 0, 3], [0] * 4 + [-7], [0] * 19 + [11]]
    model = RUDDER("MlpPolicy", DummyVecEnv([lambda s=s: ScriptedRewardEnv(s) for s in scripts]), **SMALL_OPTIONS)
    rewards = collect_training_rewards(model, 8)[:60]
    for env, script in enumerate(scripts):
        assert rewards[:, env].reshape(-1, len(script)).sum(1) == pytest.approx(script[-1], abs=1e-4)
    assert np.all(rewards != 0)
    assert all(
        (steps, interval_reward) in [(list(range(len(s))), s[-1]) for s in scripts]
        for steps, interval_reward in get_stored_intervals(model)
    )


def test_immediate_rewards_stay_in_place_and_an_interval_reward_can_be_zero():
    model = RUDDER("MlpPolicy", ScriptedRewardEnv([-1, -2, 0, 0, 0, -3, 0, 0], ends=[3]), **SMALL_OPTIONS)
    assert collect_training_rewards(model, 1)[:, 0] == pytest.approx([-1, -2, 0, 0, 0, -3, 0, 0], abs=1e-5)
    assert get_stored_intervals(model) == [([0, 1, 2, 3], 0), ([4, 5, 6, 7], 0)]


def test_truncated_interval_is_not_fitted_sums_to_zero_and_bootstraps():
    model = RUDDER("MlpPolicy", ScriptedRewardEnv([0, 5] + [0] * 8, terminates=False), learning_rate=0, **SMALL_OPTIONS)
    rewards = collect_training_rewards(model, 2)[:, 0]
    bootstrap = model.gamma * model.policy.predict_values(th.tensor([[10.0]])).item()
    assert rewards[2:8].sum() == pytest.approx(5, abs=0.5)
    assert rewards[2:10].sum() == pytest.approx(bootstrap, abs=1e-4)
    assert get_stored_intervals(model) == [([0, 1], 5)] * 2


@pytest.mark.parametrize("event", ["learn", "set_env", "load", "load_midway", "evaluate", "stop"])
def test_only_complete_intervals_are_stored_after_a_break(event, tmp_path):
    script = [0] * 11 + [4]
    model = RUDDER("MlpPolicy", Monitor(ScriptedRewardEnv(script)), **SMALL_OPTIONS).learn(8)
    if event == "learn":
        model.learn(8)
    elif event == "set_env":
        model.set_env(ScriptedRewardEnv(script))
    elif event == "evaluate":
        evaluate_policy(model, model.env, 1)
    elif event == "stop":
        model.learn(8, StopAt(4), reset_num_timesteps=False)
    else:
        model.save(tmp_path / "model")
        model = RUDDER.load(tmp_path / "model", model.env, force_reset=event == "load")
    collect_training_rewards(model, 3)
    expected = {"load_midway": 1, "evaluate": 1, "stop": 3}.get(event, 2)
    assert get_stored_intervals(model) == [(list(range(12)), 4)] * expected


def test_old_intervals_are_dropped():
    model = RUDDER(
        "MlpPolicy", ScriptedRewardEnv([0, 1, 0, 2, 0, 3, 0, 4]), predictor_buffer_size=5, **SMALL_OPTIONS
    ).learn(8)
    assert [interval_reward for _, interval_reward in get_stored_intervals(model)] == [3, 4]


@pytest.mark.parametrize(("algorithm", "options"), [(RUDDER, {}), (LIRPG, {"intrinsic_coef": 0, "extrinsic_coef": 1})])
def test_vec_normalize_scales_interval_rewards_without_clipping_them(algorithm, options):
    env = VecNormalize(DummyVecEnv([lambda: ScriptedRewardEnv([0] * 7 + [1000])]), clip_reward=0.1)
    rewards = collect_training_rewards(algorithm("MlpPolicy", env, **options, **SMALL_OPTIONS), 1)
    assert rewards.sum() == pytest.approx(1000 / np.sqrt(env.ret_rms.var), rel=1e-4)


@parametrize_algorithm
@pytest.mark.parametrize(
    ("observation_space", "action_space"),
    [
        (spaces.Box(-1, 1, (2, 3), np.float64), spaces.Box(-1, 1, (2,))),
        (spaces.Discrete(4), spaces.Discrete(3)),
        (spaces.MultiDiscrete([2, 3]), spaces.MultiDiscrete([3, 2])),
        (spaces.Dict(a=spaces.Box(-1, 1, (2,)), b=spaces.Discrete(3)), spaces.MultiBinary(2)),
    ],
)
def test_spaces(algorithm, observation_space, action_space):
    policy = "MultiInputPolicy" if isinstance(observation_space, spaces.Dict) else "MlpPolicy"
    env = DummyVecEnv([lambda: RandomObservationEnv(observation_space, action_space)] * 2)
    model = algorithm(policy, env, **SMALL_OPTIONS).learn(32)
    assert np.isfinite(model.policy.parameters_to_vector()).all()
    assert model.predict(observation_space.sample())[0].astype(action_space.dtype) in action_space


@parametrize_algorithm
@pytest.mark.parametrize("with_env", [False, True])
def test_save_and_load(algorithm, with_env, tmp_path):
    options = {"lstm_size": 5, "aux_coef": 0.25} if algorithm is RUDDER else {"reward_net_arch": [5]}
    model = algorithm("MlpPolicy", gym.make("DelayedPendulum-v1", interval=3), **options, **SMALL_OPTIONS).learn(16)
    model.save(tmp_path / "model")
    loaded = algorithm.load(tmp_path / "model", make_delayed_pendulums() if with_env else None)
    assert {name: getattr(loaded, name) for name in options} == options
    saved, restored = model.get_parameters(), loaded.get_parameters()
    assert len(saved) > 3
    for name, state in saved.items():
        th.testing.assert_close(restored[name].get("state", restored[name]), state.get("state", state), rtol=0, atol=0)
    obs = np.ones(3, np.float32)
    assert loaded.predict(obs, deterministic=True)[0] == model.predict(obs, deterministic=True)[0]
    if with_env:
        assert loaded.learn(16, reset_num_timesteps=False).num_timesteps == 32


def make_delayed_pendulums():
    return DummyVecEnv([lambda: gym.make("DelayedPendulum-v1", interval=(2, 5))] * 2)


@parametrize_algorithm
def test_same_seed_same_result(algorithm):
    first, second = (
        algorithm("MlpPolicy", make_delayed_pendulums(), use_sde=True, **SMALL_OPTIONS).learn(32).policy for _ in "ab"
    )
    assert np.array_equal(first.parameters_to_vector(), second.parameters_to_vector())


@parametrize_algorithm
def test_takes_the_arguments_of_ppo(algorithm):
    parameters = [
        (p.name, p.default) for p in inspect.signature(algorithm).parameters.values() if p.kind != p.KEYWORD_ONLY
    ]
    assert parameters == [(p.name, p.default) for p in inspect.signature(PPO).parameters.values()]
    assert algorithm("MlpPolicy", CueMatchEnv(), 1e-3, 128).n_steps == 128


@parametrize_algorithm
def test_images_ppo_files_and_nan_rewards_raise(algorithm, tmp_path):
    with pytest.raises(ValueError, match="images"):
        algorithm("CnnPolicy", FakeImageEnv())
    with pytest.raises(ValueError, match="rewards must be finite"):
        algorithm("MlpPolicy", ScriptedRewardEnv([0, np.nan]), **SMALL_OPTIONS).learn(8)
    PPO("MlpPolicy", CueMatchEnv()).save(tmp_path / "ppo")
    with pytest.raises(ValueError, match=algorithm.__name__):
        algorithm.load(tmp_path / "ppo")


@pytest.mark.parametrize("option", [{"lstm_size": 0}, {"predictor_learning_rate": "1e-3"}, {"use_states": "no"}])
def test_invalid_options_raise_on_creation_and_on_load(option, tmp_path):
    with pytest.raises(ValueError, match=next(iter(option))):
        RUDDER("MlpPolicy", CueMatchEnv(), **option)
    RUDDER("MlpPolicy", CueMatchEnv()).save(tmp_path / "model")
    with pytest.raises(ValueError, match=next(iter(option))):
        RUDDER.load(tmp_path / "model", **option)


def test_learns_a_delayed_task():
    model = RUDDER("MlpPolicy", make_delayed_cue_envs(), n_steps=64, n_epochs=4, seed=0).learn(8192)
    assert np.mean([episode["r"] for episode in model.ep_info_buffer]) > 8.5

    # A matching action earns 1 more than a wrong one, and the credits have to show it at the step itself.
    cues, matches = th.tensor([1.0, -1] * 5 + [1])[:, None], th.eye(2)[[1, 0] * 5]
    mistake = matches.clone()
    mistake[4] = 1 - mistake[4]
    intervals = [th.cat([cues[:-1], cues.diff(dim=0), actions], 1) for actions in (matches, mistake)]
    right, wrong = (predictions.diff()[3] for predictions in model.predictor.predict(intervals))
    assert right - wrong > 0.5
