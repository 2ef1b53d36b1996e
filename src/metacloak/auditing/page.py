"""Render the HTML pages of `audit` and `check`, which need no script and no other file."""

import base64
import io
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from metacloak.auditing.summary import VERDICT_LABELS, describe_purifier
from metacloak.errors import InputError
from metacloak.files import atomic_write
from metacloak.metrics.specs import METRICS

PAGE_MARK = b'<meta name="generator" content="metacloak">'
_MARK_SEARCH_BYTES = 500
_MAX_LOSSLESS_SIDE = 256


def check_replaceable(directory: Path, marks: Mapping[str, bytes], producer: str) -> None:
    """Raise `InputError` if writing a report would replace an unrelated file.

    Args:
        directory: The report's directory.
        marks: For each file name, the bytes that are near the start of an earlier report.
        producer: The command, for the message, such as "an audit".
    """
    for name, mark in marks.items():
        path = directory / name
        if path.exists() and not (
            path.is_file() and mark in path.read_bytes()[:_MARK_SEARCH_BYTES]
        ):
            raise InputError(
                f"{path} is not from {producer}, and would be lost.",
                hint="Choose another `output`.",
            )


def render_template(template_name: str, **context: object) -> str:
    """Return the template at the package path `template_name`, with `context` escaped as HTML."""
    import jinja2  # deferred, to keep `--help` fast
    from markupsafe import Markup, escape

    def format_code_spans(text: str) -> Markup:
        return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("metacloak", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        embed=_encode_data_url,
        code_spans=format_code_spans,
        describe_purifier=describe_purifier,
        file_name=os.path.basename,
        option_labels=_convert_keywords_to_labels,
    )
    template_globals: dict[str, Any] = environment.globals
    template_globals.update(metrics=METRICS, verdict_labels=VERDICT_LABELS)
    return environment.get_template(template_name).render(context)


def write_page(path: Path, template_name: str, **context: object) -> None:
    """Render `template_name` with `context` to the file `path`, which only its owner can read."""
    page = render_template(template_name, **context)
    with atomic_write(path, private=True) as file:
        file.write(page.encode(errors="backslashreplace"))


def _convert_keywords_to_labels(hint: str) -> str:
    """Rewrite each `name='value'` in `hint` as `name: value`, for a reader of any interface."""
    return re.sub(r"`(\w+)='?([^'`]+)'?`", r"`\1: \2`", hint)


def _encode_data_url(image: Image.Image, lossless: bool = False) -> str:
    file = io.BytesIO()
    image.save(file, "WEBP", quality=92, lossless=lossless or max(image.size) <= _MAX_LOSSLESS_SIDE)
    return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"
