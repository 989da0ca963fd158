"""No history joins two environments or two episodes, or has a gap, whatever happens between two steps."""

import io
from contextlib import closing
from functools import partial

import gymnasium as gym
import pytest
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecMonitor, VecNormalize

from sb3_delayed import HCDQN, HCSAC, HCTD3, HCTQC, DelayedReward, HCCrossQ
from tests.envs import IndexedEnv, ScriptedEnv, make_small_model
from tests.reference import get_full_batch, get_prefix_rows, get_stored_indices

INTERVALS = {0: 5, 1: 3, 2: 7}  # by the environment's name


@pytest.fixture(params=[HCSAC, HCTD3, HCTQC, HCCrossQ, HCDQN])
def cls(request):
    return request.param


def make_indexed_env(cls, name=0):
    return Monitor(IndexedEnv(name, INTERVALS[name], horizon=17 + name, discrete=cls is HCDQN))


def make_staggered_envs(cls, vec_env=DummyVecEnv):
    return vec_env([partial(make_indexed_env, cls, name) for name in INTERVALS])


def assert_correct_histories(model, stored_count=None, break_count=0):
    """
    Check each complete history against the one that its observation's environment, episode and step imply.

    :param stored_count: the expected number of steps in the buffer
    :param break_count: how many intervals have an unseen start, and so no complete history
    """
    batch = get_full_batch(model.replay_buffer)
    histories, rows = batch.histories, batch.histories.observations[:, -3:].round().tolist()
    if stored_count is not None:
        index, indices = model.replay_buffer.index, get_stored_indices(model.replay_buffer)
        assert len(indices) == stored_count
        assert len(set(index.get_intervals(indices[~index.has_history(indices)]).first)) == break_count
    assert histories.has_reward.sum() > len(batch.rewards) / 3
    for i, (name, episode, t) in enumerate(batch.observations[:, -3:].round().int().tolist()):
        interval = INTERVALS[name]
        start, read_prefix = (
            t - t % interval,
            lambda indices, i=i: [rows[r] for r in get_prefix_rows(histories, indices[i])],
        )
        steps = [[name, episode, u] for u in range(start, start + interval)]
        interval_reward = IndexedEnv.compute_reward(name, episode, start + interval)
        assert read_prefix(histories.prefix_index.tolist()) == steps[: t - start]
        assert read_prefix(histories.next_prefix_index.tolist()) == steps[: (t + 1 - start) % interval]
        assert (read_prefix(histories.interval_index.tolist()), histories.interval_rewards[i]) in [
            ([], 0),
            (steps, interval_reward),
        ]
        assert batch.rewards[i] == (interval_reward if t + 1 == start + interval else 0)
        assert batch.discounts[i] == 0 or batch.next_observations[i, -3:].round().tolist() == [name, episode, t + 1]


class StopAt(BaseCallback):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def _on_step(self):
        return self.num_timesteps != self.step


def test_staggered_environments_across_wrap_around(cls):
    model = make_small_model(cls, make_staggered_envs(cls), buffer_size=100).learn(156)
    assert model.replay_buffer.full
    assert_correct_histories(model)


def test_subprocesses_and_evaluation_on_them():
    with closing(make_staggered_envs(HCSAC, partial(SubprocVecEnv, start_method="fork"))) as env:
        model = make_small_model(HCSAC, env).learn(120, EvalCallback(env, n_eval_episodes=3, eval_freq=13, verbose=0))
        assert_correct_histories(model, 120, break_count=9)


def test_frame_stacking(cls):
    assert_correct_histories(make_small_model(cls, VecFrameStack(make_staggered_envs(cls), 3)).learn(60), 60)


@pytest.mark.parametrize("reset_num_timesteps", [True, False])
def test_second_learn_call(cls, reset_num_timesteps):
    model = make_small_model(cls, make_indexed_env(cls)).learn(24).learn(24, reset_num_timesteps=reset_num_timesteps)
    assert_correct_histories(model, 48)
    buffer = model.replay_buffer
    # Steps 22 and 23 open an interval, which is rewarded only if the episode goes on.
    assert buffer.index.has_interval_reward(get_stored_indices(buffer)[22:24]).tolist() == [not reset_num_timesteps] * 2


@pytest.mark.parametrize("force_reset", [True, False])
def test_set_env(cls, force_reset):
    model = make_small_model(cls, make_indexed_env(cls)).learn(24)
    model.set_env(make_indexed_env(cls, 1), force_reset)
    if not force_reset:
        model.env.reset()  # as in SB3, the model then steps the environment without resetting it
    assert_correct_histories(model.learn(24, reset_num_timesteps=False), 48, break_count=0 if force_reset else 1)


@pytest.mark.parametrize("step", [23, 22])  # in mid-interval, and on an interval's last step
def test_step_that_stops_training_is_stored(cls, step):
    model = make_small_model(cls, make_indexed_env(cls)).learn(99, StopAt(step))
    assert_correct_histories(model.learn(24, reset_num_timesteps=False), step + 24)


def test_exception_in_the_environment():
    env = make_indexed_env(HCSAC)
    model, step = make_small_model(HCSAC, env).learn(23), env.step

    def step_then_interrupt(action):
        step(action)
        raise KeyboardInterrupt

    env.step = step_then_interrupt
    with pytest.raises(KeyboardInterrupt):
        model.learn(5, reset_num_timesteps=False)
    env.step = step
    assert_correct_histories(model.learn(20, reset_num_timesteps=False), 43, break_count=1)


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: VecNormalize(DummyVecEnv([lambda: env]), clip_obs=1e9)])
def test_evaluation_on_the_training_environment(cls, wrap):
    env = wrap(make_indexed_env(cls))
    model = make_small_model(cls, env, train_freq=1).learn(
        50, EvalCallback(env, n_eval_episodes=1, eval_freq=13, verbose=0)
    )
    evaluate_policy(model, env, 1)
    assert_correct_histories(model.learn(20, reset_num_timesteps=False), 70, break_count=4)


@pytest.mark.parametrize("force_reset", [True, False])
def test_resuming_in_mid_interval(cls, force_reset):
    model, archive, buffer = (
        make_small_model(cls, make_staggered_envs(cls), train_freq=1).learn(39),
        io.BytesIO(),
        io.BytesIO(),
    )
    model.save(archive)
    model.save_replay_buffer(buffer)
    buffer.seek(0)
    resumed = cls.load(archive, make_staggered_envs(cls), force_reset=force_reset)
    resumed.load_replay_buffer(buffer)
    if not force_reset:
        resumed.env.reset()
    assert_correct_histories(resumed.learn(39, reset_num_timesteps=False), 78, break_count=0 if force_reset else 3)


def test_buffer_shared_by_two_models():
    first, second = (make_small_model(HCSAC, make_indexed_env(HCSAC, name)).learn(23) for name in (0, 1))
    second.replay_buffer = first.replay_buffer
    for model in (second, first):
        model.learn(13, reset_num_timesteps=False)
    assert_correct_histories(first, 49, break_count=2)


@pytest.mark.filterwarnings("ignore:The last trajectory")
def test_optimize_memory_usage(cls):
    options = {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}
    assert_correct_histories(
        make_small_model(
            cls, VecMonitor(DummyVecEnv([partial(IndexedEnv, discrete=cls is HCDQN)])), buffer_size=40, **options
        )
        .learn(24)
        .learn(29)
    )


def test_time_limit_outside_the_delay_wrapper():
    env = gym.wrappers.TimeLimit(DelayedReward(ScriptedEnv([1.0] * 99), 3), 5)
    batch = get_full_batch(make_small_model(HCSAC, env).learn(10).replay_buffer)
    assert batch.histories.interval_rewards.flatten().tolist() == [3, 3, 3, 0, 0] * 2
    assert batch.histories.has_reward.flatten().tolist() == [1, 1, 1, 0, 0] * 2
    assert [len(get_prefix_rows(batch.histories, p)) for p in batch.histories.next_prefix_index.tolist()] == [
        1,
        2,
        0,
        1,
        2,
    ] * 2
    assert (batch.discounts > 0).all()
