"""The values in the tables of Liu et al. (2024), as columns beside a benchmark's results."""

import csv
from collections.abc import Sequence
from pathlib import Path

from metacloak.benchmarking.statistics import ResultGroup
from metacloak.benchmarking.tables import Column, Number, Table, format_axis_value, is_lower_better
from metacloak.metrics.specs import METRICS

_VALUES_PATH = Path(__file__).with_name("published.csv")
_CELEBA_NAME = "CelebA-HQ"


def build_published_columns(
    groups: Sequence[ResultGroup], table_number: int, data_path: str
) -> Table:
    """Return a column for each metric in one of the paper's tables.

    Args:
        groups: The rows. One that the paper lacks has no values.
        table_number: The number of the table in the paper.
        data_path: If it contains `celeba`, CelebA-HQ's values are preferred to VGGFace2's.
    """
    with _VALUES_PATH.open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["table"] == str(table_number)]
    dataset_name = rows[0]["data"]
    if "celeba" in data_path.lower() and any(row["data"] == _CELEBA_NAME for row in rows):
        dataset_name = _CELEBA_NAME
    rows = [row for row in rows if row["data"] == dataset_name]
    matched_rows = [_find_row(group, rows) for group in groups]
    return [
        Column(
            metric,
            [Number(float(row[metric])) if row else None for row in matched_rows],
            lower_is_better=is_lower_better(metric),
            group_title=f"published, {dataset_name}",
        )
        for metric, value in rows[0].items()
        if metric in METRICS.builtins and value
    ]


def _find_row(group: ResultGroup, rows: Sequence[dict[str, str]]) -> dict[str, str] | None:
    expected = {axis: format_axis_value(value) for axis, value in group.axis_values.items()}
    expected["method"] = group.label
    del expected["target"]  # the paper's values are shown whichever model ran
    return next((row for row in rows if expected.items() <= row.items()), None)
