"""Write a benchmark's tables and plots. Each states the model and the device that ran."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from metacloak.benchmarking import plots
from metacloak.benchmarking.grid import Grid
from metacloak.benchmarking.published import build_published_columns
from metacloak.benchmarking.records import Record
from metacloak.benchmarking.statistics import ResultGroup, find_varying_axes, group_records
from metacloak.benchmarking.table_formats import (
    escape_markdown,
    format_csv,
    format_latex,
    format_markdown,
)
from metacloak.benchmarking.tables import (
    SIGNIFICANCE_LEVEL,
    Column,
    Table,
    build_result_table,
    build_significance_table,
)
from metacloak.evaluation.subject import Subject
from metacloak.files import atomic_write

_TABLE_FILENAMES = [
    f"{name}.{extension}" for name in ("table", "tests") for extension in ("md", "tex", "csv")
]
_PLOT_FILENAMES = [
    f"{name}.png" for name in ("strength", "radius", "share", "pictures", "patterns", "histogram")
]
_PLOT_DPI = 150
_LEGEND = (
    "Scores are the mean ± standard deviation over all generated images. {label} is marked where "
    "it protects more than every other method against the same attacker, with p of at most {level} "
    "in Wilcoxon's test over images (*, as in the paper) and over subjects (†). PSNR (dB) and SSIM "
    "compare the protected images with their originals. Seconds and PFLOP are the cost of "
    "protecting one subject; PFLOP is computed for a model of Stable Diffusion's size."
)
_LATEX_LEGEND = (
    "Arrows point in the direction that favours the defender. The best score against each "
    "attacker, at each radius and share, is in bold."
)
_PUBLISHED_NOTE = "Columns marked published are from table {} of Liu et al. (2024), not this run."


def write_report(
    records: Sequence[Record],
    subjects: Sequence[Subject],
    grid: Grid,
    notes: Sequence[str],
    data_path: str,
    suite_directory: Path,
) -> tuple[str, list[Path]]:
    """Replace the tables and plots, and return the main table as Markdown and the files' paths.

    Args:
        records: The record of every cell.
        subjects: The subjects in `records`.
        grid: The grid that ran.
        notes: Sentences to print below the main table.
        data_path: The data set's path, which selects the published values.
        suite_directory: Where the files go. The stage cache is beside it.
    """
    groups, compared_label = group_records(records), grid.compared_label
    metrics = list(dict.fromkeys(name for record in records for name in record.metrics))
    basis, suite_name = _describe_basis(records), suite_directory.name
    notes = [basis, *notes, _LEGEND.format(label=compared_label, level=SIGNIFICANCE_LEVEL)]
    table = build_result_table(groups, metrics, compared_label)
    if grid.published:
        table += build_published_columns(groups, grid.published, data_path)
        notes.append(_PUBLISHED_NOTE.format(grid.published))
    significance_table = build_significance_table(groups, metrics, compared_label)

    paths = [suite_directory / name for name in _TABLE_FILENAMES + _PLOT_FILENAMES]
    for path in paths:
        path.unlink(missing_ok=True)
    title = grid.title or suite_name
    markdown = _write_table(table, title, notes, suite_directory / "table", suite_name)
    if significance_table:
        title, path = "Wilcoxon's two-sided signed-rank tests", suite_directory / "tests"
        _write_table(significance_table, title, [basis], path, f"{suite_name}-tests")
    scored_groups = [group for group in groups if group.records]
    with matplotlib.rc_context({"text.parse_math": False}):
        for name, figure in _iter_plots(scored_groups, metrics, subjects, grid, suite_directory):
            figure.suptitle(basis, size=10, wrap=True)
            with atomic_write(suite_directory / f"{name}.png") as file:
                figure.savefig(file, format="png", dpi=_PLOT_DPI, bbox_inches="tight")
    return markdown, [path for path in paths if path.exists()]


def remove_tables(suite_directory: Path) -> None:
    """Delete the tables of an earlier run from `suite_directory`."""
    for name in _TABLE_FILENAMES:
        (suite_directory / name).unlink(missing_ok=True)


def _describe_basis(records: Sequence[Record]) -> str:
    """Return a sentence that names the victims' models and devices."""
    models = ", ".join(dict.fromkeys(Path(record.target).name for record in records))
    if records[0].miniature:
        models += " (the miniature, not Stable Diffusion)"
    devices = ", ".join(dict.fromkeys(record.device for record in records if record.device))
    return f"On {models}; {devices or 'no device'}."


def _write_table(table: Table, title: str, notes: Sequence[str], path: Path, label: str) -> str:
    """Write `table` to `path` with each extension, and return the Markdown.

    The first of `notes` is the basis, which the CSV file repeats in every row.
    """
    footer = "".join(f"\n{escape_markdown(note)}\n" for note in notes)
    markdown = f"# {escape_markdown(title)}\n\n{format_markdown(table)}{footer}"
    sentences = [f"{title}.", *notes]
    if any(column.lower_is_better is not None for column in table):
        sentences.append(_LATEX_LEGEND)
    basis_column = Column("basis", [notes[0]] * len(table[0].values))
    contents = {
        ".md": markdown.encode("utf-8", "replace"),
        ".tex": format_latex(table, " ".join(sentences), label).encode("utf-8", "replace"),
        ".csv": format_csv([*table, basis_column]).encode("utf-8-sig", "replace"),
    }
    for extension, content in contents.items():
        with atomic_write(path.with_suffix(extension)) as file:
            file.write(content)
    return markdown


def _iter_plots(
    groups: Sequence[ResultGroup],
    metrics: Sequence[str],
    subjects: Sequence[Subject],
    grid: Grid,
    suite_directory: Path,
) -> Iterator[tuple[str, Figure]]:
    """Yield the name and the figure of each plot that applies to `groups`."""
    if not groups:
        return
    output_directory = suite_directory.parent
    yield "strength", plots.plot_strength(groups, metrics[0])
    yield "pictures", plots.plot_samples(groups, output_directory)
    for axis in find_varying_axes(groups):
        if axis in plots.AXIS_TITLES:
            yield axis, plots.plot_curves(groups, metrics, axis)
    protected_groups = [group for group in groups if group.records[0].ssim is not None]
    if grid.patterns and protected_groups:
        deltas = [_load_deltas(g.records[0], subjects, output_directory) for g in protected_groups]
        yield "patterns", plots.plot_wavelet_bands(protected_groups, deltas)
        yield "histogram", plots.plot_histogram(protected_groups, deltas)


def _load_deltas(
    record: Record, subjects: Sequence[Subject], output_directory: Path
) -> list[plots.Delta]:
    subject = next(subject for subject in subjects if subject.name == record.subject)
    deltas = []
    for index, original in enumerate(subject.training_images):
        with Image.open(output_directory / record.stages["cloak"] / f"{index}.png") as protected:
            protected_values = np.asarray(protected.convert("RGB"), float)
        deltas.append(protected_values - np.asarray(original.load_pixels().convert("RGB"), float))
    return deltas
