"""Terminal output: the progress bar, tables, errors and log records."""

import io
import logging
import re
import sys
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import contextmanager
from typing import Self

import typer

from metacloak.cli.options import format_parameters_as_flags
from metacloak.errors import MetaCloakError
from metacloak.formatting import STAGE_LABELS, format_duration
from metacloak.progress import Progress

logger = logging.getLogger(__name__)

_CONTROL_CHARACTER = re.compile(r"[\0-\t\v-\x1f\x7f-\x9f]")
"""Every one except the line feed."""
_UNLIMITED_WIDTH = 100_000


class ProgressDisplay:
    """Shows `Progress` events on standard error. Use it as a context manager.

    A terminal gets a bar. Any other stream gets a line for each stage and each tenth of the work.
    """

    def __init__(self) -> None:
        import rich.progress  # deferred to keep `--help` fast
        from rich.console import Console

        console = Console(stderr=True)
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}"),
            rich.progress.BarColumn(),
            rich.progress.TaskProgressColumn(),
            rich.progress.TextColumn("{task.fields[time_left]}"),
            console=console,
            transient=True,
            redirect_stdout=False,
            disable=not console.is_interactive,
        )
        self._task_id = self._bar.add_task("", total=1, time_left="")
        self._has_shown_estimate = False
        self._previous_line_key: tuple[str, int] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def show(self, event: Progress) -> None:
        """Display `event`. Pass this method as `on_progress`."""
        label, time_left = STAGE_LABELS[event.stage], ""
        if event.notice:
            print_escaped(format_parameters_as_flags(event.notice), stderr=True)
        if event.seconds_left:
            duration = format_duration(event.seconds_left)
            time_left = f"{duration} left"
            if not self._has_shown_estimate:
                print_escaped(f"This will take about {duration} on {event.device}.", stderr=True)
                self._has_shown_estimate = True
        self._bar.update(
            self._task_id, description=label, completed=event.fraction, time_left=time_left
        )
        # A model is loaded without the bar, because its download shows bars of its own.
        if event.device or event.stage in ("reading", "preparing"):
            self._bar.start()
        else:
            self.close()
        line_key = label, int(10 * event.fraction)
        if not self._bar.live.is_started and line_key != self._previous_line_key:
            status = f": {event.fraction:.0%}, {time_left}" if time_left else "..."
            print_escaped(label + status, stderr=True)
        self._previous_line_key = line_key

    def close(self) -> None:
        """Remove the bar. A later event shows it again."""
        if self._bar.live.is_started:
            self._bar.stop()


@contextmanager
def handle_cli_errors(interrupt_message: str | Callable[[], str]) -> Generator[ProgressDisplay]:
    """Yield a display, and turn an expected error or Ctrl-C into a message and an exit status.

    Args:
        interrupt_message: The text to print after Ctrl-C, or a function that returns it then.
    """
    try:
        with ProgressDisplay() as display:
            yield display
    except (MetaCloakError, OSError) as error:
        logger.debug("The command failed.", exc_info=True)
        print_escaped(format_parameters_as_flags(f"Error: {error}"), stderr=True)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        message = interrupt_message if isinstance(interrupt_message, str) else interrupt_message()
        print_escaped(message, stderr=True)
        raise typer.Exit(130) from None


@contextmanager
def show_log_records() -> Generator[None]:
    """Print every record of the package's logger on standard error."""
    package_logger, handler = logging.getLogger("metacloak"), _EscapingHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(name)s: %(message)s", "%H:%M:%S"))
    previous_level = package_logger.level
    package_logger.addHandler(handler)
    package_logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        package_logger.setLevel(previous_level)
        package_logger.removeHandler(handler)


def format_warning(warning: str) -> str:
    """Return the line that shows the library's `warning`."""
    return f"Warning: {format_parameters_as_flags(warning)}"


def format_table(rows: Iterable[Sequence[str]]) -> str:
    """Return `rows` as aligned, indented columns of plain text. No cell is wrapped or cut."""
    from rich.console import Console  # deferred to keep `--help` fast
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*(Text(_escape_text(cell, "utf-8")) for cell in row))
    file = io.StringIO()
    Console(file=file, width=_UNLIMITED_WIDTH, color_system=None, force_jupyter=False).print(table)
    return "\n".join(f"  {line.rstrip()}" for line in file.getvalue().splitlines())


def print_escaped(text: str, stderr: bool = False) -> None:
    """Print `text` to standard output or `stderr`. No file name can move the cursor or fail."""
    stream = sys.stderr if stderr else sys.stdout
    print(_escape_text(text, stream.encoding or "utf-8"), file=stream, flush=True)


def _escape_text(text: str, encoding: str) -> str:
    text = _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)
    return text.encode(encoding, "backslashreplace").decode(encoding)


class _EscapingHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, since the bar replaces it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print_escaped(self.format(record), stderr=True)
        except OSError:
            self.handleError(record)
