"""The command-line interface. Each subcommand imports its dependencies lazily."""

import argparse
import io
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("sb3-delayed", description="Compare methods on tasks with delayed rewards.")
    commands = parser.add_subparsers(dest="command", required=True)
    run_parser = commands.add_parser("run", help="train the runs of a spec that have not finished yet")
    run_parser.add_argument(
        "spec_path", type=Path, metavar="spec", help="a YAML file of methods, tasks, delays and seeds"
    )
    run_parser.add_argument(
        "--out",
        dest="output_path",
        type=Path,
        default=Path("runs"),
        metavar="DIR",
        help="the output directory (default: runs)",
    )
    run_parser.add_argument("--jobs", type=int, default=1, metavar="N", help="number of parallel runs (default: 1)")
    run_parser.add_argument("--methods", nargs="+", action="extend", metavar="LABEL", help="train only these methods")
    launchers = ("joblib", "slurm", "submitit-local")
    run_parser.add_argument(
        "--launcher", choices=launchers, default="joblib", help="the job launcher (default: joblib)"
    )
    run_parser.add_argument("--dry-run", action="store_true", help="check the spec and list its runs")
    report_parser = commands.add_parser("report", help="write tables and plots of the runs that have finished")
    report_parser.add_argument("output_path", type=Path, metavar="DIR", help="the --out directory of the run command")
    return parser


@contextmanager
def _interrupt_on_signals() -> Iterator[None]:
    """Raise ``KeyboardInterrupt(signal_number)`` on SIGINT or SIGTERM, so that the launcher stops its jobs."""

    def raise_interrupt(signal_number: int, frame: object) -> None:
        raise KeyboardInterrupt(signal_number)

    handlers = {number: signal.signal(number, raise_interrupt) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _dispatch_command(command: str, options: dict) -> int:
    if command == "run":
        from sb3_delayed.experiments.runner import run_sweep

        with _interrupt_on_signals():
            return 1 if run_sweep(**options) else 0
    from sb3_delayed.experiments.reporting import write_report

    print(write_report(options["output_path"]))
    print(f"The report, its plots and the CSV files are in {options['output_path']}.")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    """
    Run the ``sb3-delayed`` command.

    :param argv: the arguments, or None for ``sys.argv[1:]``
    :return: the exit status: 0 on success, 1 if a run failed, 2 for invalid input, 130 after SIGINT, 143 after SIGTERM
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # its encoding may lack the characters of a label
    options = vars(_build_parser().parse_args(argv))
    try:
        return _dispatch_command(options.pop("command"), options)
    except KeyboardInterrupt as interrupt:
        print("\nInterrupted. Run the same command to resume.", file=sys.stderr)
        return 128 + (interrupt.args[0] if interrupt.args else signal.SIGINT)
    except ImportError as error:
        extras = "all,slurm" if error.name == "submitit" else "all"
        message = f'{error}: install it with pip install "sb3_delayed[{extras}]".'
    except OSError as error:
        message = f"{error}: check the path, and that it can be read or written."
    except ValueError as error:
        message = str(error)
    print(f"sb3-delayed: {message}", file=sys.stderr)
    return 2
