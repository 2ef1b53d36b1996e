"""Group records, and compute the statistics of the paper's appendix B.1 and Wilcoxon's tests."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import Enum
from typing import NamedTuple

import numpy as np
from scipy import stats

from metacloak.benchmarking.records import Record

AXES = "victim", "target", "transform", "purifier", "share", "radius"
"""The fields of `Record` that a grid can vary, besides the method."""
_PROTECTION_AXES = "share", "radius"


class RecordField(Enum):
    """A numeric field of `Record`, which describes the cell's protected images."""

    PSNR = "psnr"
    SSIM = "ssim"
    LPIPS = "lpips"
    SECONDS = "seconds"
    WORK = "work"


Quantity = str | RecordField
"""The name of a metric, or a field."""


class ResultGroup(NamedTuple):
    """The cells that differ only in their subject and seed. Each is one row of a table."""

    label: str
    axis_values: dict[str, object]
    records: list[Record]
    """Those of the cells that succeeded."""
    failure_count: int

    @property
    def subject_count(self) -> int:
        return len({record.subject for record in self.records})

    def get_values(self, quantity: Quantity) -> list[list[float]]:
        """Return the values of `quantity`, in a list for each subject that has any."""
        values_by_subject: dict[str, list[float]] = defaultdict(list)
        for record in self.records:
            if isinstance(quantity, RecordField):
                value = getattr(record, quantity.value)
                values = [] if value is None else [value]
            else:
                values = record.scores.get(quantity, [])
            if values:
                values_by_subject[record.subject] += values
        return list(values_by_subject.values())

    def compute_mean_std(self, quantity: Quantity) -> tuple[float, float] | None:
        """Return the mean and the population standard deviation of `quantity`."""
        subject_values = self.get_values(quantity)
        if not subject_values:
            return None
        values = np.concatenate(subject_values)
        return float(values.mean()), float(values.std())

    def compute_standard_error(self, quantity: Quantity, over_subjects: bool) -> float:
        """Return the standard error of the mean of `quantity`, or NaN with under two samples.

        The samples are the subjects' means if `over_subjects`, and otherwise the single values.
        """
        subject_values = self.get_values(quantity)
        if over_subjects:
            samples = [float(np.mean(values)) for values in subject_values]
        else:
            samples = [value for values in subject_values for value in values]
        return float(stats.sem(samples)) if len(samples) > 1 else np.nan


class WilcoxonResult(NamedTuple):
    mean_difference: float
    image_p_value: float
    """The paper's test, which treats the images from one victim as independent."""
    subject_p_value: float


def group_records(records: Iterable[Record]) -> list[ResultGroup]:
    """Group `records` by their label and their values of `AXES`, in order of appearance."""
    records_by_key = defaultdict(list)
    for record in records:
        records_by_key[record.label, *(getattr(record, axis) for axis in AXES)].append(record)
    groups = []
    for (label, *values), members in records_by_key.items():
        succeeded = [record for record in members if not record.error]
        axis_values = dict(zip(AXES, values, strict=True))
        groups.append(ResultGroup(label, axis_values, succeeded, len(members) - len(succeeded)))
    return groups


def find_varying_axes(groups: Sequence[ResultGroup]) -> list[str]:
    """Return the axes on which `groups` differ, ignoring that `clean` has no share or radius."""
    protected_groups = [
        group for group in groups if any(group.axis_values[axis] for axis in _PROTECTION_AXES)
    ]
    return [
        axis
        for axis in AXES
        if len({group.axis_values[axis] for group in protected_groups or groups} - {None}) > 1
    ]


def get_baselines(group: ResultGroup, groups: Sequence[ResultGroup]) -> list[ResultGroup]:
    """Return the other methods in `groups` that face the same attacker as `group`.

    A method that ran at the share or the radius of `group` counts only at that value.
    """
    baselines = [other for other in groups if other.label != group.label]
    for axis, value in group.axis_values.items():
        if axis in _PROTECTION_AXES:
            matched_labels = {
                other.label for other in baselines if other.axis_values[axis] == value
            }
        else:
            matched_labels = {other.label for other in baselines}
        baselines = [
            other
            for other in baselines
            if other.axis_values[axis] == value or other.label not in matched_labels
        ]
    return baselines


def compare_groups(group: ResultGroup, baseline: ResultGroup, metric: str) -> WilcoxonResult | None:
    """Run two-sided signed-rank tests on `metric` in `group` minus `baseline`.

    Paired images share their subject, seed, prompt and noise. Without a pair, return None.
    """
    baseline_scores = {(record.subject, record.seed): record.scores for record in baseline.records}
    differences: dict[str, list[float]] = defaultdict(list)
    for record in group.records:
        scores = baseline_scores.get((record.subject, record.seed), {})
        if metric in scores:
            differences[record.subject] += np.subtract(
                record.scores[metric], scores[metric]
            ).tolist()
    if not differences:
        return None
    image_differences = [value for values in differences.values() for value in values]
    subject_differences = [float(np.mean(values)) for values in differences.values()]
    return WilcoxonResult(
        float(np.mean(image_differences)),
        _compute_p_value(image_differences),
        _compute_p_value(subject_differences),
    )


def _compute_p_value(differences: Sequence[float]) -> float:
    return float(stats.wilcoxon(differences).pvalue) if any(differences) else 1.0
