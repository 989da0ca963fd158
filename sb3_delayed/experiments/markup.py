"""Render tables as Markdown and LaTeX through pandas, with special characters in labels escaped."""

import re

import pandas as pd

from sb3_delayed.experiments.tables import Table

#: what pandas leaves unescaped; at the start of a row, brackets and an asterisk are options of \\
LATEX_ESCAPES = str.maketrans(
    {character: f"{{{character}}}" for character in "[]*"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "λ": r"$\lambda$", "γ": r"$\gamma$"}
)


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def escape_markdown(text: str) -> str:
    """
    Return ``text`` on one line, with Markdown's special characters escaped.

    :param text: a label or a caption
    """
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", _collapse_whitespace(text))


def _escape_latex(text: str) -> str:
    styler = pd.DataFrame([[_collapse_whitespace(text)]]).style.format(escape="latex").hide(axis=0).hide(axis=1)
    return styler.to_string().removesuffix("\n").translate(LATEX_ESCAPES)


def to_markdown(table: Table, heading_level: int) -> str:
    """
    Render a table as a Markdown section with its title and caption.

    :param table: the table to render
    :param heading_level: the level of the section's heading
    """
    frame = pd.DataFrame(table.rows, columns=table.header)
    labels = table.header[: table.n_labels]
    frame[labels] = frame[labels].map(escape_markdown)
    alignments = ["left" if column in labels else "right" for column in table.header]
    body = frame.to_markdown(index=False, colalign=alignments, disable_numparse=True)
    return f"{'#' * heading_level} {table.title}\n\n{escape_markdown(table.caption)}\n\n{body}\n"


def to_latex(table: Table, spec_name: str | None) -> str:
    """
    Render a table as a LaTeX ``table`` environment that requires no package.

    :param table: the table to render
    :param spec_name: added to the title, in a report of several specs
    """
    frame = pd.DataFrame(table.rows, columns=table.header).map(_collapse_whitespace)
    labels, values = table.header[: table.n_labels], table.header[table.n_labels :]
    rules = [{"selector": rule, "props": ":hline;"} for rule in ("toprule", "midrule", "bottomrule")]
    title = f"{table.title} ({spec_name})" if spec_name else table.title
    return (
        frame.style.hide(axis=0)
        .format(lambda text: text.translate(LATEX_ESCAPES), subset=labels, escape="latex")
        .format(lambda text: text.replace("-", "$-$"), subset=values)
        .set_table_styles(rules)
        .to_latex(
            column_format="l" * len(labels) + "r" * len(values),
            position_float="centering",
            caption=_escape_latex(f"{title}. {table.caption}"),
        )
    )
