"""Unmodified RL Zoo's commands, called in this process. ``test_install.py`` runs them as subprocesses."""

import json
import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import optuna
import pytest
import rl_zoo3
import yaml
from rl_zoo3.enjoy import enjoy
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from rl_zoo3.train import train
from stable_baselines3 import SAC
from stable_baselines3.common.save_util import load_from_pkl

from sb3_delayed import HCDQN, HCSAC
from sb3_delayed.experiments.settings import get_option_names
from sb3_delayed.registry import ALGORITHMS, get_hyperparams_path

PENDULUM = "--env DelayedPendulum-v1"


@pytest.fixture
def run_zoo(tmp_path, monkeypatch):
    """Return a function that runs a command in an empty directory and returns the newest run's log directory."""
    monkeypatch.chdir(tmp_path)

    def run(command, arguments):
        default_arguments = ["--eval-freq", "-1", "--seed", "0"] if command is train else ["--no-render", "-f", "logs"]
        monkeypatch.setattr(sys, "argv", ["zoo", *default_arguments, *arguments.split()])
        command()
        return max(tmp_path.glob("logs/*/*_[0-9]"), key=lambda path: path.name, default=None)

    return run


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_train_and_enjoy_use_the_default_entry(run_zoo, algo, capsys):
    env = "CartPole-v1" if algo == "hcdqn" else "Pendulum-v1"
    overrides = "--hyperparams n_steps:64" if algo in ("hcppo", "rudder", "lirpg") else ""
    run = run_zoo(train, f"--algo {algo} --env {env} -n 104 {overrides}")
    model = ALGORITHMS[algo].load(run / f"{env}.zip")
    assert model._n_updates > 0
    assert model.observation_space == gym.make(env).observation_space
    run_zoo(enjoy, f"--algo {algo} --env {env} -n 501")
    assert "Mean reward" in capsys.readouterr().out


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_entries_have_registered_ids_and_valid_options(algo):
    for env, entry in yaml.safe_load(get_hyperparams_path(algo).read_text()).items():
        assert env in ("default", "atari") or env in gym.registry
        assert set(entry) - {"n_timesteps"} <= get_option_names(ALGORITHMS[algo])


def test_paper_entry_with_env_kwargs_and_subprocesses(run_zoo):
    arguments = "--env DelayedReacher-v5 -n 100 --vec-env subproc --env-kwargs interval:7 --hyperparams n_envs:2"
    run = run_zoo(train, f"--algo hcsac {arguments} --save-replay-buffer")
    model = HCSAC.load(run / "DelayedReacher-v5.zip")
    assert (model.objective, model.batch_size, model.observation_space.shape) == ("spread", 128, (11,))
    buffer = load_from_pkl(run / "replay_buffer.pkl")
    buffer.synchronize()
    assert list(buffer.index.recent_lengths) == [7] * 14 + [1] * 2


@pytest.fixture
def atari_id():
    gym.register_envs(pytest.importorskip("ale_py", reason="requires the atari extra"))
    return "PongNoFrameskip-v4"


def test_hcdqn_trains_on_stacked_atari_frames(run_zoo, atari_id):
    run = run_zoo(train, f"--algo hcdqn --env {atari_id} -n 40 --hyperparams buffer_size:100 learning_starts:30")
    model = HCDQN.load(run / f"{atari_id}.zip")
    assert model.observation_space.shape == (4, 84, 84)
    assert model._n_updates > 0


@pytest.mark.parametrize(("algo", "arguments"), [("hcsac", "continuous:True"), ("lirpg", "--hyperparams n_steps:64")])
def test_default_settings_train_on_atari_ram(run_zoo, atari_id, algo, arguments):
    run = run_zoo(train, f"--algo {algo} --env {atari_id} -n 104 --env-kwargs obs_type:'ram' {arguments}")
    assert ALGORITHMS[algo].load(run / f"{atari_id}.zip")._n_updates > 0


def test_hcdqn_has_zoos_dqn_settings_for_atari():
    expected = yaml.safe_load((Path(rl_zoo3.__file__).parent / "hyperparams" / "dqn.yml").read_text())["atari"]
    del expected["optimize_memory_usage"]  # False, which is the default
    assert yaml.safe_load(get_hyperparams_path("hcdqn").read_text())["atari"] == expected


@pytest.mark.parametrize("name", sorted({*ALGORITHMS, "hcsac_fast"} - {"hcdqn"}))
def test_other_files_use_their_default_entry_for_atari(name):
    entries = yaml.safe_load(get_hyperparams_path(name).read_text())
    assert entries["atari"] == entries["default"]


def test_console_command_trains_and_plots(tmp_path):
    command = Path(sys.executable).with_name("rl_zoo3")
    for arguments in (f"train --algo hcsac {PENDULUM} -n 201", f"plot_train --algo hcsac {PENDULUM} -f logs -w 1"):
        environment = os.environ | {"MPLBACKEND": "agg"}
        result = subprocess.run([command, *arguments.split()], cwd=tmp_path, env=environment, capture_output=True)
        assert result.returncode == 0, result.stderr.decode()
    assert (tmp_path / "logs/hcsac/DelayedPendulum-v1_1/DelayedPendulum-v1.zip").exists()


def test_fast_preset(run_zoo):
    run = run_zoo(train, f"--algo hcsac {PENDULUM} -n 5010 --conf-file {get_hyperparams_path('hcsac_fast')}")
    model = HCSAC.load(run / "DelayedPendulum-v1.zip")
    assert (model.objective, model.policy.net_arch, model._n_updates) == ("spread", [128, 128], 5)


def test_resuming_with_the_buffer(run_zoo):
    first = run_zoo(train, f"--algo hcsac {PENDULUM} -n 110 --save-replay-buffer")
    second = run_zoo(train, f"--algo hcsac {PENDULUM} -n 120 --save-replay-buffer -i {first}/DelayedPendulum-v1.zip")
    buffer = load_from_pkl(second / "replay_buffer.pkl")
    buffer.synchronize()
    assert buffer.index.offsets[:230].tolist() == [t % 20 for t in [*range(110), *range(120)]]
    assert HCSAC.load(second / "DelayedPendulum-v1.zip")._n_updates == 10 + 20


def test_conf_file_takes_precedence(run_zoo):
    entry = {"policy": "MlpPolicy", "n_timesteps": 102, "history": "pairwise", "history_kwargs": {"k": 2}}
    Path("hcsac.yml").write_text(json.dumps({"DelayedPendulum-v1": entry}))
    run = run_zoo(train, f"--algo hcsac {PENDULUM} --conf-file hcsac.yml")
    assert len(HCSAC.load(run / "DelayedPendulum-v1.zip").history_model.network.terms) == 3


def test_optimize(run_zoo):
    run_zoo(train, f"--algo hcsac {PENDULUM} -n 104 -optimize --n-trials 2 --n-evaluations 1 --eval-episodes 1")
    study = load_from_pkl(next(Path("logs/hcsac").glob("*.pkl")))
    assert [trial.state.name for trial in study.trials] == ["COMPLETE"] * 2
    assert {"history", "objective", "gamma"} <= {name.removeprefix("one_minus_") for name in study.best_params}


@pytest.mark.parametrize("objective", ["spread", "paper"])
def test_reg_coef_is_tuned_only_for_the_paper_objective(objective):
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    study.enqueue_trial({"objective": objective})
    sampled = HYPERPARAMS_SAMPLER["hcsac"](study.ask(), 1, 1, {"using_her_replay_buffer": False})
    assert ("reg_coef" in sampled) == (objective == "paper")


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_search_spaces_produce_valid_options(algo):
    trial = optuna.create_study(sampler=optuna.samplers.RandomSampler(0)).ask()
    sampled = HYPERPARAMS_SAMPLER[algo](trial, 1, 1, {"using_her_replay_buffer": False})
    stored = HYPERPARAMS_CONVERTER[algo](trial.params)
    assert set(sampled) | set(stored) <= get_option_names(ALGORITHMS[algo])


def test_builtin_algorithms_keep_their_settings(run_zoo):
    model = SAC.load(run_zoo(train, "--algo sac --env MountainCarContinuous-v0 -n 1") / "MountainCarContinuous-v0.zip")
    assert (model.use_sde, model.gamma) == (True, 0.9999)


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


def test_the_hook_imports_nothing_in_an_unrelated_process():
    modules = run_python("import sys; print(*sys.modules)").stdout.split()
    assert "_sb3_delayed_hook" in modules
    assert not {"sb3_delayed", "torch", "numpy", "rl_zoo3"} & set(modules)


def test_zoo_imports_when_the_package_fails_to_import():
    result = run_python("import sys; sys.modules['sb3_delayed'] = None; import rl_zoo3.train; print(*rl_zoo3.ALGOS)")
    assert "sac" in result.stdout.split()
    assert "could not add its algorithms" in result.stderr


def test_package_can_be_imported_before_zoo():
    code = "import sys, sb3_delayed; print(*sys.modules); import rl_zoo3; assert 'hcsac' in rl_zoo3.ALGOS"
    assert not {"rl_zoo3", "mujoco", "optuna"} & set(run_python(code).stdout.split())
