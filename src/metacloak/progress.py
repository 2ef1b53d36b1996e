"""Progress events, and the tracker that computes their fraction and remaining time.

Every long operation is a generator of `Progress` events that returns its result.
"""

import time
from collections import Counter
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Literal, NamedTuple

ProgressStage = Literal[
    "reading",
    "metrics",
    "loading",
    "preparing",
    "class images",
    "pool",
    "crafting",
    "purifying",
    "strangers",
    "attacking",
    "measuring",
    "checking",
    "writing",
    "benching",
    "tables",
]
WorkUnit = Literal[
    "class image", "training step", "search", "image step", "face step", "sampling batch"
]
"""A kind of step whose duration is nearly constant within a run. Checkpoints store these names."""

_MIN_SMOOTHING_WEIGHT = 0.05
_PRIOR_FRACTION = 0.1
"""The fraction of a run over which measured times replace the initial estimate."""


@dataclass(frozen=True)
class Progress:
    """The status of a running command.

    Attributes:
        stage: What the command is doing now.
        fraction: The completed fraction of the whole run, from 0 to 1. It never decreases.
        seconds_left: The estimated remaining time, or None before anything has been timed.
        device: The device, or None before it is chosen.
        notice: A message to show now, such as that a metric is unavailable.
    """

    stage: ProgressStage
    fraction: float = 0.0
    seconds_left: float | None = None
    device: str | None = None
    notice: str | None = None


ProgressCallback = Callable[[Progress], object]
type Operation[T] = Generator[Progress, None, T]


class Workload(NamedTuple):
    """The number of units of one kind in a run, and the cost of each in TFLOP."""

    unit_count: int
    unit_cost: float


class ProgressTracker:
    """Tracks one operation, which has either workloads or weighted children.

    The events of a child describe the whole run.
    """

    def __init__(self) -> None:
        self.device: str | None = None
        self.seconds_per_cost: float | None = None
        """The initial estimate for one unit of cost, or of a child's weight."""
        self.completed_counts = Counter[WorkUnit]()
        self._stage: ProgressStage = "loading"
        self._fixed_stage: ProgressStage | None = None
        self._parent: ProgressTracker | None = None
        self._weight = self._fraction = 0.0
        self._total_child_weight = self._completed_child_weight = 0.0
        self._workloads: Mapping[WorkUnit, Workload] = {}
        self._timed_counts = Counter[WorkUnit]()
        self._unit_seconds: dict[WorkUnit, float] = {}
        self._start_time = self._event_time = time.monotonic()

    def create_child(self, weight: float, stage: ProgressStage | None = None) -> ProgressTracker:
        """Return the tracker of a part. Create all children before the first one reports.

        Args:
            weight: The part's size, relative to the other children.
            stage: If given, it replaces the stage of each of the part's events.
        """
        child = ProgressTracker()
        child._parent, child._weight, child._fixed_stage = self, weight, stage
        self._total_child_weight += weight
        self._start_time = time.monotonic()
        return child

    def set_workloads(self, workloads: Mapping[WorkUnit, Workload]) -> None:
        """Declare the units that `advance` will count."""
        self._workloads = workloads

    def advance(self, unit: WorkUnit) -> Progress:
        """Count one `unit`, timed from the previous event, and return the next event."""
        seconds = time.monotonic() - self._event_time
        self.completed_counts[unit] += 1
        self._timed_counts[unit] += 1
        weight = max(1 / self._timed_counts[unit], _MIN_SMOOTHING_WEIGHT)
        self._unit_seconds[unit] = (1 - weight) * self._unit_seconds.get(unit, 0) + weight * seconds
        workload = self._workloads.get(unit)
        if workload and workload.unit_cost and not self.seconds_per_cost:
            self.seconds_per_cost = seconds / workload.unit_cost
        return self.report()

    def report(self, stage: ProgressStage | None = None, notice: str | None = None) -> Progress:
        """Return an event for the current status. `stage` defaults to that of the previous one."""
        self._stage, self._event_time = stage or self._stage, time.monotonic()
        if self._total_child_weight:
            return self._make_event(self._fraction, self._estimate_children(), notice)
        total_cost = sum(count * cost for count, cost in self._workloads.values())
        remaining_cost, remaining_seconds = 0.0, 0.0
        for unit, (count, cost) in self._workloads.items():
            remaining_count = max(count - self.completed_counts[unit], 0)
            unit_seconds = self._unit_seconds.get(unit, cost * (self.seconds_per_cost or 0))
            remaining_cost += remaining_count * cost
            remaining_seconds += remaining_count * unit_seconds
        fraction = 1 - remaining_cost / total_cost if total_cost else 0
        is_timed = self.seconds_per_cost and total_cost
        return self._make_event(fraction, remaining_seconds if is_timed else None, notice)

    def report_estimate(
        self,
        stage: ProgressStage,
        fraction: float,
        seconds_left: float | None,
        notice: str | None = None,
    ) -> Progress:
        """Return an event for an operation that computes its own `fraction` and `seconds_left`."""
        self._stage = stage
        return self._make_event(fraction, seconds_left, notice)

    def finish(self, stage: ProgressStage | None = None, notice: str | None = None) -> Progress:
        """Mark this operation as complete, and return an event."""
        self._stage = stage or self._stage
        return self._make_event(1.0, 0.0, notice)

    def _make_event(
        self, fraction: float, seconds_left: float | None, notice: str | None
    ) -> Progress:
        increase = max(fraction - self._fraction, 0)
        self._fraction = max(fraction, self._fraction)
        stage, parent = self._fixed_stage or self._stage, self._parent
        if parent is None:
            return Progress(stage, self._fraction, seconds_left, self.device, notice)
        parent._stage, parent.device = stage, parent.device or self.device
        parent._completed_child_weight += increase * self._weight
        if seconds_left is None:
            total_seconds_left = parent._estimate_children()
        else:
            active_weight = (1 - self._fraction) * self._weight
            total_seconds_left = parent._estimate_children(active_weight, seconds_left)
        parent_fraction = parent._completed_child_weight / (parent._total_child_weight or 1)
        return parent._make_event(min(round(parent_fraction, 9), 1), total_seconds_left, notice)

    def _estimate_children(
        self, active_weight: float = 0, active_seconds: float = 0
    ) -> float | None:
        """Return the remaining time, given that `active_weight` needs `active_seconds`."""
        known_weight = self._completed_child_weight + active_weight
        unknown_weight = max(self._total_child_weight - known_weight, 0)
        if not known_weight:
            return self.seconds_per_cost and self.seconds_per_cost * unknown_weight
        rate = (time.monotonic() - self._start_time + active_seconds) / known_weight
        if self.seconds_per_cost:
            confidence = min(known_weight / self._total_child_weight / _PRIOR_FRACTION, 1)
            rate = confidence * rate + (1 - confidence) * self.seconds_per_cost
        return active_seconds + rate * round(unknown_weight, 9)


def run_to_completion[T](operation: Operation[T], on_progress: ProgressCallback | None = None) -> T:
    """Pass each event of `operation` to `on_progress`, and return the operation's result."""
    with closing(operation):
        while True:
            try:
                event = next(operation)
            except StopIteration as stop:
                result: T = stop.value
                return result
            if on_progress:
                on_progress(event)


def append_result[T](operation: Operation[T]) -> Generator[Progress | T]:
    """Yield the events of `operation` and then its result, as the public iterators do."""
    result = yield from operation
    yield result
