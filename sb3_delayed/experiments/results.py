"""The finished runs of a sweep as data frames."""

import json
from dataclasses import dataclass

import pandas as pd

from sb3_delayed.experiments.output_directory import OutputDirectory
from sb3_delayed.experiments.plans import Plan, read_plans

LABEL_COLUMNS = ["task", "delay", "method", "seed", "run"]


@dataclass(frozen=True)
class Results:
    """
    The results in an output directory, restricted to the runs of one spec.

    :param spec_name: the path of the spec from the output directory, or None if the plan does not record it
    :param planned: one row per sweep entry, finished or not
    :param scores: one row per finished entry, with its score, settings, warnings and code versions
    :param curves: one row per evaluation of a finished entry
    :param reference: as in ``Sweep``
    :param offsets: as in ``Sweep``
    :param final_evals: as in ``Sweep``
    """

    spec_name: str | None
    planned: pd.DataFrame
    scores: pd.DataFrame
    curves: pd.DataFrame
    reference: str | None
    offsets: dict[str, float]
    final_evals: int


def _load_plan_results(output_directory: OutputDirectory, plan: Plan) -> Results:
    scores, curves = [], []
    for entry in plan["cells"]:
        if (path := output_directory.get_result_path(entry["run"])).exists():
            result = output_directory.read_json(path, ("run", "evaluations", "resumed_at", "machine", "versions"))
            run, final_evaluations = result["run"], result["evaluations"][-plan["final_evals"] :]
            curves += [entry | evaluation for evaluation in result["evaluations"]]
            scores.append(
                entry
                | {
                    "score": sum(evaluation["return"] for evaluation in final_evaluations) / len(final_evaluations),
                    "seconds": final_evaluations[-1]["seconds"],
                }
                | {key: run[key] for key in ("env", "algo", "dense", "steps", "eval_every", "eval_episodes")}
                | {key: json.dumps(run[key], sort_keys=True) for key in ("env_kwargs", "settings")}
                | {"resumes": len(result["resumed_at"]), "machine": result["machine"]}
                | {f"{package}_version": version for package, version in result["versions"].items()}
                | {"commit": result.get("commit") or ""}
                | {"sources": ", ".join(f"{name} {digest}" for name, digest in result.get("sources", {}).items())}
                | {"warnings": "\n".join(" ".join(text.split()) for text in result.get("warnings", ()))}
            )
    return Results(
        plan.get("spec"),
        pd.DataFrame(plan["cells"]),
        pd.DataFrame(
            scores, columns=None if scores else [*LABEL_COLUMNS, "score", "seconds", "machine", "sources", "warnings"]
        ),
        pd.DataFrame(curves, columns=[*LABEL_COLUMNS, "step", "seconds", "return"]),
        plan["reference"],
        plan["offsets"],
        plan["final_evals"],
    )


def load_results(output_directory: OutputDirectory) -> list[Results]:
    """
    Load the results of each spec in an output directory, starting with the one that was run last.

    :param output_directory: the output directory of a sweep, which may still be running
    """
    return [_load_plan_results(output_directory, plan) for plan in read_plans(output_directory)]


def write_csv(all_results: list[Results], output_directory: OutputDirectory) -> None:
    """
    Write ``scores.csv`` and ``curves.csv``.

    Strings that a spreadsheet would parse as formulas are prefixed with an apostrophe.

    :param all_results: the results of each spec
    :param output_directory: the sweep's output directory
    """
    for name in ("scores", "curves"):
        frames = [getattr(results, name).assign(spec=results.spec_name or "") for results in all_results]
        table = pd.concat([frame for frame in frames if not frame.empty] or frames, ignore_index=True)
        text = table.replace(r"^([=+\-@\t\r])", r"'\1", regex=True).to_csv(index=False, lineterminator="\n")
        output_directory.write_text(output_directory.path / f"{name}.csv", text)
