"""``sb3-delayed report``: writes a sweep's tables and plots to its output directory."""

import re
from pathlib import Path

from sb3_delayed.experiments.markup import escape_markdown, to_latex, to_markdown
from sb3_delayed.experiments.output_directory import OutputDirectory
from sb3_delayed.experiments.plots import make_curves_figure
from sb3_delayed.experiments.results import Results, load_results, write_csv
from sb3_delayed.experiments.tables import make_tables
from sb3_delayed.files import write_atomically


def _write_plots(results: Results, output_directory: OutputDirectory, suffix: str) -> dict[str, str]:
    """Write a spec's learning curves, and return the alternative text of each file by its name."""
    alt_texts: dict[str, str] = {}
    for x_column, axis_name in () if results.curves.empty else (("step", "steps"), ("seconds", "time")):
        name = f"curves_by_{axis_name}{suffix}.png"
        with write_atomically(output_directory.path / name, output_directory.unfinished_directory) as temporary_path:
            make_curves_figure(results, x_column).savefig(temporary_path, format="png", dpi=120)
        alt_texts[name] = f"Return by {axis_name}: the mean and one standard deviation over seeds"
    return alt_texts


def write_report(path: Path) -> str:
    """
    Write the tables, plots and CSV files for the runs that have finished, with one section for each spec.

    :param path: the sweep's output directory
    :return: the report as Markdown
    """
    output_directory = OutputDirectory(path)
    all_results = load_results(output_directory)
    markdown_parts, latex_parts, image_names = ["# Results\n"], [], set[str]()
    for index, results in enumerate(all_results):
        spec_name = (results.spec_name or "An earlier spec") if len(all_results) > 1 else None
        tables = make_tables(results)
        alt_texts = _write_plots(results, output_directory, f"_{index + 1}" if index else "")
        markdown_parts += [f"## {escape_markdown(spec_name)}\n"] if spec_name else []
        markdown_parts += [
            f"{results.scores['run'].nunique()} of {results.planned['run'].nunique()} runs have finished.\n",
            *(to_markdown(table, 3 if spec_name else 2) for table in tables),
            *(f"![{alt_text}]({name})\n" for name, alt_text in alt_texts.items()),
        ]
        latex_parts += [to_latex(table, spec_name) for table in tables]
        image_names.update(alt_texts)
    for image_path in path.glob("curves_by_*.png"):
        if re.fullmatch(r"curves_by_(steps|time)(_\d)?", image_path.stem) and image_path.name not in image_names:
            image_path.unlink()  # it shows runs that are no longer reported
    write_csv(all_results, output_directory)
    markdown = "\n".join(markdown_parts)
    output_directory.write_text(path / "report.md", markdown)
    output_directory.write_text(path / "report.tex", "\n".join(latex_parts))
    return markdown
