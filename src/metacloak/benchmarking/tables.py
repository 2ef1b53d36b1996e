"""Build the content of a benchmark's tables, independently of their file format."""

from collections.abc import Sequence
from typing import NamedTuple

from metacloak.benchmarking.statistics import (
    RecordField,
    ResultGroup,
    compare_groups,
    find_varying_axes,
    get_baselines,
)
from metacloak.metrics.specs import METRICS

SIGNIFICANCE_LEVEL = 0.01
IMAGE_TEST_MARK, SUBJECT_TEST_MARK = "*", "†"


class Number(NamedTuple):
    value: float
    std: float | None = None
    significance_marks: str = ""
    is_best: bool = False


class Column(NamedTuple):
    title: str
    values: Sequence[str | Number | None]
    number_format: str = ".3f"
    lower_is_better: bool | None = None
    """For the defender. None if the column has no preferred direction."""
    group_title: str = ""
    """A heading that adjacent columns share."""

    @property
    def full_title(self) -> str:
        return f"{self.group_title}: {self.title}" if self.group_title else self.title


Table = list[Column]


def build_result_table(
    groups: Sequence[ResultGroup], metrics: Sequence[str], compared_label: str
) -> Table:
    """Return a row for each of `groups`, with its `metrics`, distortion and cost.

    The rows with `compared_label` get significance marks.
    """
    table = _build_label_columns(groups, find_varying_axes(groups))
    table.append(Column("subjects", [Number(group.subject_count) for group in groups], ".0f"))
    if any(group.failure_count for group in groups):
        table.append(
            Column("failed cells", [Number(group.failure_count) for group in groups], ".0f")
        )
    table += [_build_metric_column(groups, metric, compared_label) for metric in metrics]
    for title, field, number_format, lower_is_better in (
        ("PSNR", RecordField.PSNR, ".1f", False),
        ("SSIM", RecordField.SSIM, ".3f", False),
        ("LPIPS", RecordField.LPIPS, ".3f", True),
        ("seconds", RecordField.SECONDS, ".1f", True),
        ("PFLOP", RecordField.WORK, ".1f", True),
    ):
        summaries = [group.compute_mean_std(field) for group in groups]
        means = [Number(summary[0]) if summary else None for summary in summaries]
        if any(means) or field is not RecordField.LPIPS:
            table.append(Column(title, means, number_format, lower_is_better))
    return table


def build_significance_table(
    groups: Sequence[ResultGroup], metrics: Sequence[str], compared_label: str
) -> Table:
    """Return the tests of `compared_label` against its baselines in `groups`, on all `metrics`.

    The table is empty if there is nothing to compare.
    """
    rows = []
    for metric in metrics:
        for group in groups:
            if group.label != compared_label:
                continue
            for baseline in get_baselines(group, groups):
                result = compare_groups(group, baseline, metric)
                if result:
                    rows.append((group, baseline.label, metric, *map(Number, result)))
    if not rows:
        return []
    compared, labels, names, differences, image_p_values, subject_p_values = zip(*rows, strict=True)
    return [
        *_build_label_columns(compared, find_varying_axes(groups)),
        Column("against", labels),
        Column("metric", names),
        Column("gap", differences),
        Column("p over pictures", image_p_values, ".2g"),
        Column("p over subjects", subject_p_values, ".2g"),
    ]


def is_lower_better(metric: str) -> bool:
    """Return whether a lower `metric` means more protection."""
    return METRICS[metric].higher_is_better  # which takes the attacker's side


def format_axis_value(value: object) -> str:
    """Return `value`, which is one of `ResultGroup.axis_values`, as a table shows it."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "" if value is None else str(value)


def _build_label_columns(groups: Sequence[ResultGroup], axes: Sequence[str]) -> Table:
    table = [Column("method", [group.label for group in groups])]
    for axis in axes:
        table.append(Column(axis, [format_axis_value(group.axis_values[axis]) for group in groups]))
    return table


def _build_metric_column(groups: Sequence[ResultGroup], metric: str, compared_label: str) -> Column:
    values: list[Number | None] = []
    for group in groups:
        summary = group.compute_mean_std(metric)
        if summary is None:
            values.append(None)
            continue
        baselines, marks = get_baselines(group, groups), ""
        if group.label == compared_label:
            marks = _compute_significance_marks(group, baselines, metric)
        values.append(Number(*summary, marks, _is_best_mean(summary[0], baselines, metric)))
    return Column(metric, values, lower_is_better=is_lower_better(metric))


def _is_best_mean(mean: float, baselines: Sequence[ResultGroup], metric: str) -> bool:
    """Return whether `mean` protects more than one of `baselines`, and less than none."""
    sign = 1 if is_lower_better(metric) else -1
    summaries = [baseline.compute_mean_std(metric) for baseline in baselines]
    margins = [sign * (summary[0] - mean) for summary in summaries if summary]
    return bool(margins) and min(margins) >= 0 and max(margins) > 0


def _compute_significance_marks(
    group: ResultGroup, baselines: Sequence[ResultGroup], metric: str
) -> str:
    """Return the mark of each test by which `group` protects more than all `baselines`."""
    sign = 1 if is_lower_better(metric) else -1
    comparisons = [compare_groups(group, baseline, metric) for baseline in baselines]
    results = [result for result in comparisons if result]
    if not results or any(sign * result.mean_difference >= 0 for result in results):
        return ""
    marks = ""
    if all(result.image_p_value <= SIGNIFICANCE_LEVEL for result in results):
        marks += IMAGE_TEST_MARK
    if all(result.subject_p_value <= SIGNIFICANCE_LEVEL for result in results):
        marks += SUBJECT_TEST_MARK
    return marks
