"""Parsing, validation and expansion of sweep specs."""

import io
from pathlib import Path

import pytest
import yaml

from sb3_delayed.experiments.cli import main
from sb3_delayed.experiments.spec import load_sweep

ROOT = Path(__file__).parent.parent
SHIPPED_SPECS = sorted([*ROOT.glob("examples/**/*.yml"), *ROOT.glob("results/*/spec.yml")])
VALID_SPEC = "tasks: [Pendulum-v1]\nmethods: [sac, hcsac]\ndelays: [20]\nsteps: 1000\n"


@pytest.fixture
def load_spec(tmp_path):
    def load_spec(text, encoding="utf-8"):
        (tmp_path / "spec.yml").write_bytes(text.encode(encoding))
        return load_sweep(tmp_path / "spec.yml")

    return load_spec


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_numbers_line_endings_and_byte_order_marks_are_parsed(load_spec, encoding):
    text = "tasks: Pendulum-v1\r\nmethods: hcsac\r\ndelays: [[15, 20], 020]\r\nsteps: 1e5\r\nseeds: [7]\r\n"
    first, second = (entry.run for entry in load_spec(text + "settings: {learning_rate: 3e-4}\r\n", encoding).entries)
    assert (first.steps, first.seed, first.settings["learning_rate"]) == (100_000, 7, 0.0003)
    assert (first.delay["interval"], second.delay["interval"]) == ([15, 20], 20)


def test_settings_precedence(load_spec):
    spec = """
    tasks: {Hopper-v5: {settings: {gamma: 0.5, tau: 0.5}}}
    methods: {Mine: {algo: hcsac, gamma: 0.25}}
    settings: {gamma: 0.75, tau: 0.75, batch_size: 7}
    delays: [{interval: 20, overlap: 5}]
    steps: 10
    """
    settings = load_spec(spec).entries[0].run.settings
    assert [settings[key] for key in ("gamma", "tau", "batch_size", "overlap")] == [0.25, 0.5, 7, 5]
    assert (settings["learning_starts"], settings["env_wrapper"]) == (5000, "sb3_delayed.IntervalPhase")


@pytest.mark.parametrize(
    ("old", "new", "is_equivalent"),
    [
        ("1000", "1e3", True),
        ("1000", "'1000'", True),
        ("sac, hcsac", "SAC, HCSAC", True),
        ("[20]", "['20']", True),
        ("1000", "2000", False),
        ("[20]", "[21]", False),
        ("\nsteps", "\nsettings: {tau: 1}\nsteps", False),
    ],
)
def test_run_name_depends_only_on_parsed_values(load_spec, old, new, is_equivalent):
    original_names, modified_names = (
        {entry.run.name for entry in load_spec(text).entries} for text in (VALID_SPEC, VALID_SPEC.replace(old, new))
    )
    assert original_names == modified_names if is_equivalent else not original_names & modified_names


@pytest.mark.parametrize(
    ("method", "expected"), [("hcsac", [None, None]), ("{HC: {algo: hcsac, objective: paper}}", ["paper"] * 2)]
)
def test_sweeps_use_paper_objective_only_if_explicit(load_spec, method, expected):
    sweep = load_spec(f"tasks: Hopper-v5\nmethods: {method}\ndelays: [60, episode]\nsteps: 10\nseeds: 1")
    assert [entry.run.settings.get("objective") for entry in sweep.entries] == expected


@pytest.mark.parametrize("name", ["sac", "td3", "tqc", "crossq", "dqn"])
@pytest.mark.parametrize("task", ["Pendulum-v1", "CartPole-v1", "Hopper-v5"])
def test_base_algorithm_settings_match_hc_variant(load_spec, name, task):
    sweep = load_spec(f"tasks: {task}\nmethods: [{name}, hc{name}]\ndelays: 20\nsteps: 10\nseeds: 1")
    base_settings, hc_settings = (entry.run.settings for entry in sweep.entries)
    assert base_settings == {key: value for key, value in hc_settings.items() if key not in ("history", "objective")}


def test_summed_delays_share_one_dense_run(load_spec):
    text = VALID_SPEC.replace("[sac, hcsac]", "{Dense: {algo: sac, dense: true}}") + "seeds: 1"
    names = [
        entry.run.name
        for entry in load_spec(text.replace("[20]", "[20, episode, {interval: 20, aggregate: max}]")).entries
    ]
    assert names[0] == names[1] != names[2]


def test_quoted_settings_have_the_type_of_their_option(load_spec):
    settings = """{learning_rate: "3e-3", gamma: '0.5', batch_size: "64", train_freq: "4", use_sde: "false",
        n_envs: "2", ent_coef: "0.1", tau: 1}"""
    actual = load_spec(f"{VALID_SPEC}settings: {settings}").entries[0].run.settings
    expected = {"learning_rate": 0.003, "gamma": 0.5, "batch_size": 64, "train_freq": 4, "use_sde": False, "n_envs": 2}
    expected |= {"ent_coef": "0.1", "tau": 1}  # valid as they are, and hashed into the run's name
    assert {key: repr(actual[key]) for key in expected} == {key: repr(value) for key, value in expected.items()}


def test_schedules_lists_and_merge_keys_are_accepted(load_spec):
    text = """{tasks: Pendulum-v1, delays: 20, steps: 10, seeds: 1, methods: {
        A: &base {algo: sac, learning_rate: lin_3e-4, train_freq: [1, episode]}, B: {<<: *base, algo: td3}}}"""
    run = load_spec(text).entries[1].run
    assert (run.algo, run.settings["learning_rate"], run.settings["train_freq"]) == ("td3", "lin_3e-4", [1, "episode"])


@pytest.mark.parametrize(
    ("time", "minutes"),
    {
        "90": 90,
        "'90'": 90,
        "90:01": 91,
        "10:00:00": 600,
        "1-2": 1560,
        "1-2:03": 1563,
        "1-0:0:30": 1441,
        "UNLIMITED": 0,
    }.items(),
)
def test_slurm_time_is_converted_to_minutes(load_spec, time, minutes):
    assert load_spec(f"{VALID_SPEC}slurm:\n  time: {time}").slurm == {"time": minutes}


def make_aliases(template, count):
    """Return a YAML list in which each anchored item refers to the previous one through ``template``."""
    return f"[&a0 {{x: 1}}, {', '.join(f'&a{index + 1} {template.format(index)}' for index in range(count))}]"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("methods", "metods", "'metods'. Did you mean 'methods'?"),
        ("hcsac", "HCSAK", "Did you mean 'hcsac'?"),
        ("steps: 1000", "steps: 1000\nsettings: {learning_rat: 1}", "Did you mean 'learning_rate'?"),
        ("hcsac", "{HC: {algo: hcsac, history: lstm}}", "unknown history 'lstm'"),
        ("Pendulum-v1", "Pendulam-v1", "Did you mean: `Pendulum`?"),
        ("Pendulum-v1", "DelayedPendulum-v1", "is already delayed"),
        ("[20]", "[[20, 15]]", "low <= high"),
        ("[20]", "[0]", "delays.0.interval: Input should be greater than or equal to 1, got 0"),
        ("[20]", "[{interval: 5, aggregate: mx}]", "Did you mean 'max'?"),
        ("steps: 1000", "steps: 1000\nsteps: 5", "line 5 repeats 'steps'"),
        ("steps: 1000", "", "'steps' is missing"),
        ("delays: ", "\tdelays: ", "indent with spaces"),
        ("steps: ", "steps:\N{NO-BREAK SPACE}", "replace no-break spaces"),
        ("hcsac", "{HC: {algo: hcsac, hyperparams: }}", "methods.HC.hyperparams: Input should be a valid string"),
        ("1000", "yes", "steps: Input should be a valid integer, got True"),
        ("1000", "!!bool 1000", "line 4 is not a valid bool"),
        ("1000", "1e9\neval_every: 1", "limit of 100,000 evaluations"),
        ("1000", "1000\nseeds: 1e8", "seeds: a count of 100,000,000 exceeds the limit of 100,000 runs"),
        ("1000", "1000\nseeds: 50001", "is 100,002, which exceeds the limit of 100,000 runs"),
        ("1000", "1000\nseeds: [1e10]", "seeds.0: Input should be less than or equal to 4294967295"),
        ("1000", "1000\nseeds: [1, 2, 1]", "seeds: 1 is listed 2 times"),
        ("1000", "1000\nslurm: {time: 10h}", "slurm: time must be whole minutes"),
        ("1000", "1000\nsettings: {n_envs: 1e8}", "n_envs must be between 1 and 10,000"),
        ("1000", "1000\nsettings: {learning_rate: '0,003'}", "learning_rate: Input should be a valid number"),
        ("1000", "1000\nsettings: {learning_rate: lin_x}", "learning_rate: Input should be a valid number"),
        ("1000", "1000\nsettings: {batch_size: 6.5}", "batch_size: Input should be a valid integer"),
        ("1000", "1000\nsettings: {gamma: }", "gamma: Input should be a valid number, got None"),
        ("1000", "1000\nsettings: {gamma: !!set {a}}", "settings.gamma: input was not a valid JSON value"),
        ("1000", "1000\nsettings: gamma:0.5", "settings: expected a mapping, got 'gamma:0.5'"),
        ("1000", "1000\nsettings: &a {policy_kwargs: *a}", "line 5 has an alias inside its own anchor"),
        pytest.param("1000", "[" * 2000 + "]" * 2000, "line 4 is nested more than 50 levels", id="nesting"),
        pytest.param("1000", make_aliases("[*a{}]", 60), "nested more than 50 levels", id="alias chain"),
        pytest.param("1000", make_aliases("[*a{0}, *a{0}]", 40), "more than 1,000,000 characters", id="aliases"),
        pytest.param("1000", make_aliases("{{<<: [*a{0}, *a{0}]}}", 22), "more than 1,000,000", id="merge keys"),
        pytest.param("1000", "1000\n" + "#" * 2**18, "larger than 256 KiB", id="file size"),
    ],
)
def test_invalid_spec_is_reported_before_training(old, new, message, tmp_path, capsys):
    (tmp_path / "spec.yml").write_text(VALID_SPEC.replace(old, new), encoding="utf-8")
    assert main(["run", str(tmp_path / "spec.yml"), "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_label_is_printed_in_an_ascii_locale(tmp_path, monkeypatch):
    (tmp_path / "spec.yml").write_text(VALID_SPEC.replace("[sac, hcsac]", "{λ: sac}"), encoding="utf-8")
    monkeypatch.setattr("sys.stdout", output := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["run", str(tmp_path / "spec.yml"), "--dry-run", "--out", str(tmp_path / "out")]) == 0
    assert rb"| \u03bb | seed 0" in output.buffer.getvalue()


def count_expected_runs(path):
    """Count the distinct runs of a spec from its raw YAML, without the package's parser."""
    spec = yaml.safe_load(path.read_text(encoding="utf-8"))

    def count_entries(key, flag):
        entries = spec[key].values() if isinstance(spec[key], dict) else spec[key]
        n_flagged = sum(isinstance(entry, dict) and entry.get(flag, False) for entry in entries)
        return n_flagged, len(entries) - n_flagged

    n_delayed_tasks, n_dense_tasks = count_entries("tasks", "delayed")
    n_dense_methods, n_delayed_methods = count_entries("methods", "dense")
    is_summed = [
        not isinstance(delay, dict) or delay.get("aggregate", "sum") == "sum" for delay in spec.get("delays", [])
    ]
    n_dense_runs = any(is_summed) + is_summed.count(False)  # all summed delays share one dense run
    runs_per_dense_task = n_delayed_methods * len(is_summed) + n_dense_methods * n_dense_runs
    seeds = spec.get("seeds", 3)
    n_seeds = len(seeds) if isinstance(seeds, list) else seeds
    return n_seeds * (n_dense_tasks * runs_per_dense_task + n_delayed_tasks * n_delayed_methods)


@pytest.mark.parametrize("path", SHIPPED_SPECS, ids=lambda path: str(path.relative_to(ROOT)))
def test_shipped_specs_pass_a_dry_run(path, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["run", str(path), "--dry-run"]) == 0
    listed = [line for line in capsys.readouterr().out.splitlines() if line.startswith("new ")]
    assert len(listed) == count_expected_runs(path) > 0
    assert not (tmp_path / "runs").exists()
