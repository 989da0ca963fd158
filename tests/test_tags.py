"""Rewards that arrive later with a tag: the buffer against a list, and the algorithms against undelayed rewards."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecNormalize

from sb3_delayed import HCDQN, HCPPO, HCSAC, IntervalReplayBuffer, LateReward, check_intervals
from tests.envs import ScriptedEnv, SignMatchEnv, compute_match_score, make_small_model
from tests.test_on_policy import make_model as make_ppo
from tests.test_on_policy import record_rollouts

BOX = gym.spaces.Box(-np.inf, np.inf, (1,))


def add_step(buffer, tag=None, amounts=None, immediate_reward=0.0, done=False):
    """Collect one step of one environment. Its action is its number."""
    info = {"reward_tag": tag, "tagged_rewards": amounts or {}}
    number, reward = np.float32([[buffer.index.written_row_count]]), immediate_reward + sum((amounts or {}).values())
    with buffer.collect():
        buffer.add(number, number + 1, number, np.float32([reward]), np.array([done]), [info])


def make_buffer(size=100):
    return IntervalReplayBuffer(size, BOX, BOX, "cpu")


def test_amounts_match_a_table_calculated_by_hand():
    buffer = make_buffer()
    add_step(buffer, "a", immediate_reward=-1)
    add_step(buffer, "a", {"a": 2})  # while its interval is open
    add_step(buffer, "a")
    add_step(buffer, immediate_reward=0.5)
    add_step(buffer, ("b", 1), done=True)
    add_step(buffer, 0, {("b", 1): 4})  # in a later episode
    add_step(buffer, "never", {"a": 8, 0: 16}, immediate_reward=-1)
    buffer.synchronize()
    assert buffer.rewards[:7, 0].tolist() == buffer.labels[:7, 0].tolist() == [-1, 0, 10, 0.5, 4, 16, -1]
    assert buffer.index.offsets[:7].tolist() == [0, 1, 2, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("info", "message"),
    [
        ({"tagged_rewards": {"b": 1}}, "tag 'b', which environment 0 has not issued"),
        ({"tagged_rewards": {"a": np.nan}}, "tag 'a' must be a finite number"),
        ({"tagged_rewards": {"a": "1"}}, "tag 'a' must be a finite number"),
        ({"tagged_rewards": [("a", 1)]}, "must map tags to amounts"),
        ({"reward_tag": [1]}, "must be hashable"),
    ],
)
def test_an_invalid_info_raises_and_stores_nothing(info, message):
    buffer, zeros = make_buffer(), np.zeros((1, 1))
    add_step(buffer, "a")
    with pytest.raises(ValueError, match=message), buffer.collect():
        buffer.add(zeros, zeros, zeros, np.ones(1), np.zeros(1), [info])
    assert (buffer.size(), buffer.rewards.any()) == (1, False)


def test_overwritten_steps_drop_their_amounts_and_free_their_tags():
    buffer = make_buffer(10)
    for tag in range(1000):
        add_step(buffer, tag, {tag - 9: 1.0, tag - 10: 100.0} if tag >= 10 else {})
    assert (len(buffer.tag_ledger.rows), buffer.tag_ledger.dropped_count) == (10, 990)
    assert sorted(buffer.rewards[:, 0]) == [0] * 9 + [1]


@pytest.mark.parametrize("size", [400, 2000])
@pytest.mark.parametrize("has_quick_amounts", [False, True])
def test_waiting_steps_do_not_bias_samples_when_only_successes_are_reported(size, has_quick_amounts):
    buffer, rng, due = make_buffer(size), np.random.default_rng(0), {}
    for tag in range(1000):
        if tag % 4 == 0:
            due.setdefault(tag + rng.integers(100, 200), {})[tag] = 1.0
        add_step(buffer, tag, due.pop(tag, {}) | ({tag: 1e-4} if has_quick_amounts else {}))
    np.random.seed(0)
    assert buffer.rewards[: buffer.size()].mean() < 0.22  # the control: sampling every step
    for batch in (buffer.sample(20_000), buffer.sample_intervals(20_000)):
        assert batch.rewards.mean() == pytest.approx(0.25, abs=0.01)
        assert 780 < batch.actions.max() < 830


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("objective", ["spread", "paper"])
def test_training_restores_the_undelayed_rewards(objective, normalize):
    env = make_vec_env(lambda: LateReward(SignMatchEnv(horizon=7), (1, 10)), 3, seed=0)
    model = make_small_model(HCSAC, VecNormalize(env) if normalize else env, objective=objective).learn(150)
    buffer = model.replay_buffer
    expected = (buffer.observations * buffer.actions)[:40, :, 0]
    assert buffer.rewards[:40] == pytest.approx(expected, abs=1e-5)
    assert buffer.labels[:40] == pytest.approx(expected, abs=1e-5)


class OrderEnv(SignMatchEnv):
    """Five consecutive steps share a tag, and their total reward arrives 12 steps after the last of them."""

    def __init__(self):
        super().__init__()
        self.rewards = []

    def step(self, action):
        obs, reward, terminated, truncated, _ = super().step(action)
        tag, count = len(self.rewards) // 5, len(self.rewards) + 1 - 12
        self.rewards.append(reward)
        amounts = {count // 5 - 1: sum(self.rewards[count - 5 : count])} if count > 0 and count % 5 == 0 else {}
        return obs, sum(amounts.values()), terminated, truncated, {"reward_tag": tag, "tagged_rewards": amounts}


def test_the_reward_of_a_shared_tag_is_redistributed_over_its_steps():
    env = OrderEnv()
    buffer = make_small_model(HCSAC, env, learning_starts=550, buffer_size=600).learn(600).replay_buffer
    assert buffer.labels[:540, 0] == pytest.approx(env.rewards[:540], abs=0.15)


def test_on_policy_steps_that_are_waiting_get_predictions():
    model = make_ppo(HCPPO, make_vec_env(lambda: LateReward(SignMatchEnv(), (20, 60)), 2, seed=0)).learn(2000)
    recorder = record_rollouts(model, 64)
    expected = recorder.get_array("observations") * recorder.get_array("actions").clip(-1, 1)
    assert recorder.get_array("rewards") == pytest.approx(expected[..., 0], abs=0.15)


@pytest.mark.parametrize(("cls", "base_class"), [(HCDQN, DQN), (HCPPO, PPO)])
def test_learning_where_the_base_algorithm_does_not(cls, base_class):
    class CostlyEnv(SignMatchEnv):
        """The right action has an immediate cost, which is all that the base algorithm can attribute to it."""

        def step(self, action):
            obs, reward, terminated, truncated, _ = super().step(action)
            return obs, reward, terminated, truncated, {"cost": reward / 4}

    class ImmediateCost(gym.Wrapper):
        def step(self, action):
            obs, reward, *flags, info = self.env.step(action)
            return obs, reward - info["cost"], *flags, info

    def train_and_score(cls):
        env = ImmediateCost(LateReward(CostlyEnv(discrete=True), (10, 100)))
        make_model = make_ppo if issubclass(cls, PPO) else make_small_model
        options = {"n_steps": 64, "batch_size": 64} if issubclass(cls, PPO) else {"batch_size": 64, "buffer_size": 3000}
        return compute_match_score(make_model(cls, env, gamma=0.0, learning_rate=0.01, **options).learn(3000))

    assert train_and_score(cls) > 0.5 > train_and_score(base_class)


def make_polled_model(cls):
    """Return a model that has taken 16 steps in each of two environments, which tag them and deliver nothing."""
    infos = {step: {"reward_tag": f"order {step}"} for step in range(1, 101)}
    env = make_vec_env(lambda: ScriptedEnv([0] * 100, infos=infos), 2)
    return (make_ppo(cls, env, n_steps=16) if cls is HCPPO else make_small_model(cls, env)).learn(32)


def get_buffer(model):
    return model._labeler.buffer if isinstance(model, HCPPO) else model.replay_buffer


@pytest.mark.parametrize("cls", [HCSAC, HCPPO])
def test_add_reward_after_saving_and_loading(cls, tmp_path):
    model = make_polled_model(cls)
    model.add_reward("order 3", 1.0, env_index=1)
    model.save(tmp_path / "model")
    loaded = cls.load(tmp_path / "model")
    if cls is HCSAC:
        loaded.add_reward("order 3", 5.0)  # its step is not in the new buffer
        assert loaded.replay_buffer.tag_ledger.dropped_count == 1
        model.save_replay_buffer(tmp_path / "buffer")
        loaded.load_replay_buffer(tmp_path / "buffer")
    loaded.add_reward("order 3", 2.0, env_index=1)
    loaded.add_reward("order 5", np.float32(4))
    rewards = get_buffer(loaded).rewards
    assert (rewards[2, 1], rewards[4, 0], rewards.sum()) == (3, 4, 7)
    assert (tmp_path / "model.zip").stat().st_size < 500_000

    loaded.add_reward("order 17", 1.0)  # the environment may have issued it after the save
    assert get_buffer(loaded).tag_ledger.dropped_count == 1
    for arguments, message in [(("order 17", 1), "has not issued"), (("order 3", 1, 2), "less than n_envs=2")]:
        with pytest.raises(ValueError, match=message):
            model.add_reward(*arguments)


@pytest.mark.parametrize("cls", [HCSAC, HCPPO])
def test_tags_that_were_issued_to_an_evaluation_are_dropped(cls):
    model = (make_ppo if cls is HCPPO else make_small_model)(cls, OrderEnv()).learn(32)
    evaluate_policy(model, model.get_env(), 2)
    assert get_buffer(model.learn(32)).tag_ledger.dropped_count > 0


def test_add_reward_sets_the_scale_of_vecnormalize():
    def poll(variables, _):
        model.add_reward(tag := variables["infos"][0]["reward_tag"], [0.05, 50][tag % 2])
        return True

    infos = {step: {"reward_tag": step} for step in range(1, 101)}
    env = VecNormalize(make_vec_env(lambda: ScriptedEnv([0] * 100, infos=infos)))
    model = make_small_model(HCSAC, env, learning_starts=50)
    rewards = model.learn(50, poll).replay_buffer.sample(100, env).rewards
    assert rewards.max() / rewards.min() == pytest.approx(1000, rel=1e-3)


@pytest.mark.parametrize("cls", [HCSAC, HCPPO])
def test_add_reward_from_a_callback_for_the_present_step(cls):
    def poll(variables, _):
        model.add_reward(variables["infos"][1]["reward_tag"], 1.0, env_index=1)
        return True

    model = make_polled_model(cls)
    rewards = get_buffer(model.learn(32, poll, reset_num_timesteps=False)).rewards
    assert rewards[:32].tolist() == [[0, 0]] * 16 + [[0, 1]] * 16


def test_dropped_rewards_are_logged():
    model = make_small_model(HCSAC, LateReward(SignMatchEnv(), 30), buffer_size=20).learn(100)
    model.set_logger(logger := Logger(None, []))
    logger.dump = lambda step: None
    model.dump_logs()
    assert logger.name_to_value["rollout/dropped_rewards"] == 70


def test_an_environment_that_was_stepped_before_training():
    env = LateReward(SignMatchEnv(), 10)
    check_intervals(env, 50)
    assert make_small_model(HCSAC, env, seed=None).learn(20).replay_buffer.tag_ledger.dropped_count == 10


def test_late_reward_delivers_each_reward_once_within_the_delay():
    env, earned, delays = LateReward(SignMatchEnv(horizon=7), (2, 5)), {}, set()
    env.reset(seed=0)
    for step in range(200):
        _, reward, terminated, _, info = env.step(np.float32([step / 200]))
        earned[info["reward_tag"]] = step, info["dense_reward"]
        assert reward == sum(info["tagged_rewards"].values())
        for tag, amount in info["tagged_rewards"].items():
            earned_step, expected = earned.pop(tag)
            delays.add(step - earned_step)
            assert amount == expected
        if terminated:
            env.reset()
    assert delays == {2, 3, 4, 5}
    assert min(step for step, _ in earned.values()) >= 195
    check_env(LateReward(gym.make("Pendulum-v1")), skip_render_check=True)
    assert pickle.loads(pickle.dumps(env)).step(np.ones(1))[1] == env.step(np.ones(1))[1]


@pytest.mark.parametrize("delay", [0, (3, 2), None, 1.5])
def test_an_invalid_delay(delay):
    with pytest.raises(ValueError, match="delay"):
        LateReward(SignMatchEnv(), delay)
