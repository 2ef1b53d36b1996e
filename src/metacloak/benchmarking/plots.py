"""Plot a benchmark's results. No figure uses pyplot, so none needs a display or shares state."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import pywt
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image, ImageOps

from metacloak.benchmarking.statistics import Quantity, RecordField, ResultGroup, find_varying_axes
from metacloak.benchmarking.tables import format_axis_value, is_lower_better
from metacloak.imaging.grids import split_image_grid

Delta = NDArray[np.float64]
"""A protected image minus its original, in grey levels, with the shape HWC."""

AXIS_TITLES = {"radius": "radius (grey levels)", "share": "protected share of the images"}
"""The axes along which metrics are plotted as curves."""
_SAMPLE_COUNT = 6
_TILE_SIDE, _TILE_MARGIN = 132, 2
_BAND_NAMES = "low", "horizontal", "vertical", "diagonal"
_LABEL_WIDTH = 34
"""In characters."""
_LINE_INCHES = 0.2
_MARKERS = "osD^vPX"


def plot_strength(groups: Sequence[ResultGroup], metric: str) -> Figure:
    """Plot `metric`, the distortion and the optimization time of each of `groups` as bars."""
    labels, over_subjects = _format_labels(groups), _has_several_subjects(groups)
    row_inches = 0.1 + _LINE_INCHES * max(label.count("\n") + 1 for label in labels)
    figure = Figure((11, 1.8 + row_inches * len(groups)), layout="constrained")
    panels = figure.subplots(1, 3, sharey=True)
    titles: dict[Quantity, str] = {
        metric: _format_metric_title(metric),
        RecordField.SSIM: "1 - SSIM\n(lower is less visible)",
        RecordField.SECONDS: "optimization time (s)",
    }
    for panel, (quantity, title) in zip(panels, titles.items(), strict=True):
        means, errors = _compute_means_and_errors(groups, quantity, over_subjects)
        lengths = 1 - means if quantity is RecordField.SSIM else means
        panel.barh(range(len(groups)), lengths, xerr=errors, capsize=3)
        panel.locator_params("x", nbins=4)
        panel.set(xlabel=title, yticks=range(len(groups)), yticklabels=labels)
    panels[0].set_ylim(len(groups) - 0.5, -0.5)
    _describe_error_bars(figure, over_subjects)
    return figure


def plot_curves(groups: Sequence[ResultGroup], metrics: Sequence[str], axis: str) -> Figure:
    """Plot each of `metrics` in `groups` against `axis`, which is a key of `AXIS_TITLES`.

    A group without a position on the axis, such as `clean`, is a dashed line in a shaded band.
    """
    series_by_label, over_subjects = _collect_series(groups, axis), _has_several_subjects(groups)
    legend_inches = _LINE_INCHES * sum(label.count("\n") + 1.5 for label in series_by_label)
    figure = Figure((3.3 * len(metrics) + 4, max(4, legend_inches + 1.5)), layout="constrained")
    panels = figure.subplots(1, len(metrics), squeeze=False)[0]
    for panel, metric in zip(panels, metrics, strict=True):
        for index, (label, series) in enumerate(series_by_label.items()):
            positions: list[Any] = [group.axis_values[axis] for group in series]
            means, errors = _compute_means_and_errors(series, metric, over_subjects)
            color = f"C{index}"
            if any(positions):
                marker = _MARKERS[index % len(_MARKERS)]
                panel.errorbar(
                    positions, means, errors, marker=marker, capsize=3, color=color, label=label
                )
            elif np.isfinite(means[0]):
                panel.axhline(means[0], linestyle="--", color=color, label=label)
                error = np.nan_to_num(errors[0])
                panel.axhspan(means[0] - error, means[0] + error, color=color, alpha=0.15, lw=0)
        panel.set(xlabel=AXIS_TITLES[axis], ylabel=_format_metric_title(metric))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    _describe_error_bars(figure, over_subjects)
    return figure


def plot_samples(groups: Sequence[ResultGroup], output_directory: Path) -> Figure:
    """Show one subject's first training image and first samples for each of `groups`.

    `output_directory` contains the stage cache.
    """
    first_subject = groups[0].records[0].subject
    rows = []
    for group in groups:
        record = next((r for r in group.records if r.subject == first_subject), group.records[0])
        with Image.open(output_directory / record.stages["album"] / "0.png") as training_image:
            row = [training_image.copy()]
        prompt_count = len(record.prompts)
        with Image.open(output_directory / record.stages["pictures"] / "0.png") as image_grid:
            samples = split_image_grid(image_grid, image_grid.height // prompt_count)
        samples_per_prompt = len(samples) // prompt_count
        shown_count = min(samples_per_prompt, _SAMPLE_COUNT // prompt_count)
        for start in range(0, len(samples), samples_per_prompt):
            row += samples[start : start + shown_count]
        rows.append(row)
    return _plot_image_rows(rows, _format_labels(groups), ["training image", "samples"])


def plot_wavelet_bands(groups: Sequence[ResultGroup], deltas: Sequence[Sequence[Delta]]) -> Figure:
    """Show the first of each group's `deltas` and its Haar bands, as in figures 13 and 14."""
    rows, labels = [], []
    for label, group_deltas in zip(_format_labels(groups), deltas, strict=True):
        delta = group_deltas[0]
        amplitude = max(np.abs(delta).max(), 1)
        planes = [delta, *(band / 2 for band in compute_wavelet_bands(delta))]
        pixel_values = [(127.5 * (1 + plane / amplitude)).astype(np.uint8) for plane in planes]
        rows.append([Image.fromarray(values) for values in pixel_values])
        low_energy = sum(np.square(compute_wavelet_bands(d)[0]).sum() for d in group_deltas)
        energy = sum(np.square(compute_wavelet_bands(d)).sum() for d in group_deltas)
        labels.append(f"{label}\n{low_energy / (energy or 1):.0%} in the low band")
    return _plot_image_rows(rows, labels, ["perturbation", *_BAND_NAMES])


def plot_histogram(groups: Sequence[ResultGroup], deltas: Sequence[Sequence[Delta]]) -> Figure:
    """Plot the distribution of the values in each group's `deltas`, as in figure 15."""
    labels = _format_labels(groups)
    legend_inches = _LINE_INCHES * sum(label.count("\n") + 1.5 for label in labels)
    figure = Figure((9, max(4, legend_inches + 1.5)), layout="constrained")
    panel = figure.subplots()
    for label, group_deltas in zip(labels, deltas, strict=True):
        all_values = np.concatenate([delta.ravel() for delta in group_deltas])
        values, counts = np.unique(all_values, return_counts=True)
        panel.plot(values, counts / counts.sum(), marker=".", label=label)
    panel.set(xlabel="perturbation (grey levels)", ylabel="fraction of values")
    figure.legend(loc="outside right center")
    return figure


def compute_wavelet_bands(delta: Delta) -> list[Delta]:
    """Return the low, horizontal, vertical and diagonal Haar bands of `delta`."""
    low_band, detail_bands = pywt.dwt2(delta, "haar", axes=(0, 1))
    return [low_band, *detail_bands]


def _collect_series(groups: Sequence[ResultGroup], axis: str) -> dict[str, list[ResultGroup]]:
    """Return the groups that differ only on `axis`, sorted along it, by their label."""
    series_by_label: dict[str, list[Any]] = {}
    for group, label in zip(groups, _format_labels(groups, axis), strict=True):
        series_by_label.setdefault(label, []).append(group)
    # With `cross = false`, each value of another axis adds a single point, which is omitted.
    swept_methods = {series[0].label for series in series_by_label.values() if len(series) > 1}
    return {
        label: sorted(series, key=lambda group: cast(float, group.axis_values[axis] or 0))
        for label, series in series_by_label.items()
        if len(series) > 1 or series[0].label not in swept_methods
    }


def _has_several_subjects(groups: Sequence[ResultGroup]) -> bool:
    return any(group.subject_count > 1 for group in groups)


def _compute_means_and_errors(
    groups: Sequence[ResultGroup], quantity: Quantity, over_subjects: bool
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the mean and its standard error for each of `groups`. A missing value is NaN."""
    summaries = [group.compute_mean_std(quantity) for group in groups]
    means = [summary[0] if summary else np.nan for summary in summaries]
    errors = [group.compute_standard_error(quantity, over_subjects) for group in groups]
    return np.array(means), np.array(errors)


def _describe_error_bars(figure: Figure, over_subjects: bool) -> None:
    samples = "subjects" if over_subjects else "the images of one subject"
    figure.supxlabel(f"Error bars: one standard error over {samples}.", size=9)


def _format_metric_title(metric: str) -> str:
    direction = "lower" if is_lower_better(metric) else "higher"
    return f"{textwrap.fill(metric, _LABEL_WIDTH)}\n({direction} protects more)"


def _format_labels(groups: Sequence[ResultGroup], omitted_axis: str = "") -> list[str]:
    """Return each group's method and its values on the varying axes, wrapped into lines."""
    axes = [axis for axis in find_varying_axes(groups) if axis != omitted_axis]
    protected_labels = {group.label for group in groups if group.axis_values["share"]}
    labels = []
    for group in groups:
        parts = [group.label]
        for axis in axes:
            value = format_axis_value(group.axis_values[axis])
            if value and (axis != "share" or group.label in protected_labels):
                parts.append(f"{axis}\N{NO-BREAK SPACE}{value}")
        labels.append(textwrap.fill(", ".join(parts), _LABEL_WIDTH))
    return labels


def _plot_image_rows(
    rows: Sequence[Sequence[Image.Image]], labels: Sequence[str], column_titles: Sequence[str]
) -> Figure:
    """Show `rows` as one mosaic, because the layout of a panel for each image takes seconds."""
    row_count, column_count = len(rows), max(map(len, rows))
    mosaic = Image.new("RGB", (_TILE_SIDE * column_count, _TILE_SIDE * row_count), "white")
    image_side = _TILE_SIDE - 2 * _TILE_MARGIN
    for row_index, row in enumerate(rows):
        for column_index, image in enumerate(row):
            tile = ImageOps.contain(image, (image_side, image_side), Image.Resampling.BOX)
            left, top = _TILE_SIDE * column_index, _TILE_SIDE * row_index
            mosaic.paste(tile, (left + _TILE_MARGIN, top + _TILE_MARGIN))
    label_inches = 0.1 * max(len(line) for label in labels for line in label.splitlines() or [""])
    size = 0.5 + label_inches + 1.3 * column_count, 0.9 + 1.3 * row_count
    figure = Figure(size, layout="constrained")
    panel = figure.subplots()
    panel.imshow(mosaic, extent=(-0.5, column_count - 0.5, row_count - 0.5, -0.5))
    panel.set_xticks(range(len(column_titles)), column_titles)
    panel.set_yticks(range(row_count), labels)
    panel.tick_params(length=0, labeltop=True, labelbottom=False)
    panel.set_frame_on(False)
    return figure
