"""Format a table as Markdown, LaTeX or CSV. Each format escapes the user's text."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Sequence

from metacloak.benchmarking.tables import IMAGE_TEST_MARK, SUBJECT_TEST_MARK, Column, Number, Table

_MAX_LATEX_ROW_COUNT = 32
"""A float cannot break across pages, so a longer table is split."""
_LATEX_ESCAPES = str.maketrans(
    {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "†": r"$\dagger$",
        **{character: f"{{{character}}}" for character in "[]*"},  # these would modify a `\\`
        **{character: f"\\{character}" for character in "&%$#_{}"},
    }
)
_LATEX_MARKS = {IMAGE_TEST_MARK: "*", SUBJECT_TEST_MARK: r"\dagger"}
_LATEX_ARROWS = {True: r" $\downarrow$", False: r" $\uparrow$", None: ""}


def format_markdown(table: Table) -> str:
    """Return `table` as a Markdown table."""
    columns = []
    for column in table:
        cells = [_format_text_cell(value, column.number_format) for value in column.values]
        columns.append([escape_markdown(column.full_title), "---", *map(escape_markdown, cells)])
    return "".join(f"| {' | '.join(row)} |\n" for row in zip(*columns, strict=True))


def escape_markdown(text: str) -> str:
    """Return `text` on one line, with no character that Markdown interprets."""
    return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", " ".join(text.split()))


def format_latex(table: Table, caption: str, name: str) -> str:
    """Return `table` as floats for `booktabs`, scaled down if they exceed the line width.

    Args:
        table: The content.
        caption: Plain text.
        name: The label is `tab:` and this, with a hyphen for each run of other characters than
            ASCII letters and digits.
    """
    columns = [[_format_latex_cell(value, c.number_format) for value in c.values] for c in table]
    rows = [_format_latex_row(cells) for cells in zip(*columns, strict=True)]
    alignment = "".join("l" if isinstance(column.values[0], str) else "r" for column in table)
    label = "tab:" + re.sub(r"[^A-Za-z0-9]+", "-", name)
    lines = [r"% Requires \usepackage{booktabs,graphicx}"]
    caption_line = rf"\caption{{{_escape_latex(caption)}}}\label{{{label}}}"
    for batch in itertools.batched(rows, _MAX_LATEX_ROW_COUNT, strict=False):
        lines += [
            r"\begin{table*}",
            r"\centering",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
            *_format_latex_header(table),
            r"\midrule",
            *batch,
            r"\bottomrule",
            r"\end{tabular}}",
            caption_line,
            r"\end{table*}",
        ]
        caption_line = rf"\caption{{Table~\ref{{{label}}}, continued.}}"
    return "\n".join([*lines, ""])


def format_csv(table: Table) -> str:
    """Return `table` as CSV, with unrounded numbers and a column for each standard deviation."""
    columns: list[list[str | float | None]] = []
    for column in table:
        values = [value.value if isinstance(value, Number) else value for value in column.values]
        columns.append([column.full_title, *values])
        stds = [value.std if isinstance(value, Number) else None for value in column.values]
        if any(std is not None for std in stds):
            columns.append([f"{column.full_title} deviation", *stds])
    file = io.StringIO()
    csv.writer(file).writerows(map(_escape_formula, row) for row in zip(*columns, strict=True))
    return file.getvalue()


def _escape_formula(value: str | float | None) -> str | float | None:
    """Prefix an apostrophe to text that a spreadsheet would evaluate."""
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]", value) else value


def _format_text_cell(value: str | Number | None, number_format: str) -> str:
    if not isinstance(value, Number):
        return value or ""
    text = format(value.value, number_format) + value.significance_marks
    return text if value.std is None else f"{text} ± {value.std:{number_format}}"


def _format_latex_header(table: Sequence[Column]) -> list[str]:
    titles = [_escape_latex(c.title) + _LATEX_ARROWS[c.lower_is_better] for c in table]
    group_cells, rules, start_index = [], [], 1
    for group_title, columns in itertools.groupby(table, lambda column: column.group_title):
        column_count = len(list(columns))
        group_cells.append(rf"\multicolumn{{{column_count}}}{{c}}{{{_escape_latex(group_title)}}}")
        if group_title:
            rules.append(rf"\cmidrule(lr){{{start_index}-{start_index + column_count - 1}}}")
        start_index += column_count
    if not rules:
        return [_format_latex_row(titles)]
    return [_format_latex_row(group_cells), *rules, _format_latex_row(titles)]


def _format_latex_row(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _format_latex_cell(value: str | Number | None, number_format: str) -> str:
    if not isinstance(value, Number):
        return _escape_latex(value or "")
    text, _, exponent = format(value.value, number_format).partition("e")
    if exponent:
        text += rf" \times 10^{{{int(exponent)}}}"
    if value.is_best:
        text = rf"\mathbf{{{text}}}"
    if value.significance_marks:
        text += f"^{{{''.join(_LATEX_MARKS[mark] for mark in value.significance_marks)}}}"
    if value.std is not None:
        text += rf" \pm {value.std:{number_format}}"
    return f"${text}$"


def _escape_latex(text: str) -> str:
    return " ".join(text.split()).translate(_LATEX_ESCAPES)
