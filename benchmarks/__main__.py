"""``python -m benchmarks [NAME ...]``: prints speeds as ratios within one run. Run it on an idle machine."""

import argparse
from functools import partial

import torch as th

from benchmarks.memory import measure_memory
from benchmarks.operations import OPERATIONS, time_operation
from benchmarks.table import HEADER
from benchmarks.training import TRAINING_BENCHMARKS, run_benchmark

NAMES = [*TRAINING_BENCHMARKS, *OPERATIONS, "memory"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)} (default: all)")
    parser.add_argument("--rounds", type=int, default=9, help="timing rounds per candidate (default: 9)")
    parser.add_argument("--device", default="cpu", help="the torch device of the training benchmarks (default: cpu)")
    args = parser.parse_args()
    if unknown := set(args.names) - set(NAMES):
        parser.error(f"unknown benchmark {', '.join(sorted(unknown))}: choose from {', '.join(NAMES)}")

    th.set_num_threads(1)
    print(HEADER)
    for name in args.names or NAMES:
        benchmark = partial(run_benchmark, device=args.device) if name in TRAINING_BENCHMARKS else time_operation
        lines = measure_memory() if name == "memory" else benchmark(name, args.rounds)
        print(*lines, sep="\n", flush=True)
