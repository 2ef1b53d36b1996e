"""The HTML by which a notebook displays a `Result` or a `Forecast`."""

import html
from collections.abc import Iterable, Mapping, Sequence

from metacloak.imaging.discovery import Skipped


def format_html(
    headline: str,
    detail: str,
    rows: Sequence[Mapping[str, object]],
    not_protected: Iterable[Skipped],
    warnings: Iterable[str],
) -> str:
    """Return an HTML fragment in which all text is escaped.

    Args:
        headline: The first sentence, in bold.
        detail: The text after it.
        rows: The table's cells by column title. A column whose cells are all None is omitted.
        not_protected: The files to list below the table.
        warnings: The warnings to list after those.
    """
    parts = [f"<p><strong>{_escape_text(headline)}</strong> {_escape_text(detail)}</p>"]
    if rows:
        titles = [title for title in rows[0] if any(row[title] is not None for row in rows)]
        parts += ["<table><thead>", _format_row("th", titles), "</thead><tbody>"]
        parts += [_format_row("td", [row[title] for title in titles]) for row in rows]
        parts.append("</tbody></table>")
    messages = [f"Not protected: {entry.path} ({entry.reason})" for entry in not_protected]
    messages += [f"Warning: {warning}" for warning in warnings]
    parts += ["<ul>", *(f"<li>{_escape_text(message)}</li>" for message in messages), "</ul>"]
    # The classes stop MathJax from typesetting the text between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _format_row(tag: str, values: Iterable[object]) -> str:
    cells = [f'<{tag} style="text-align:left">{_escape_text(value)}</{tag}>' for value in values]
    return f"<tr>{''.join(cells)}</tr>"


def _escape_text(value: object) -> str:
    """Escape markup, and the lone surrogates of a file name that is not UTF-8."""
    text = "" if value is None else str(value)
    return html.escape(text.encode(errors="backslashreplace").decode())
