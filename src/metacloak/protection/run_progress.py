"""One fraction and one time estimate for a whole run: reading, all batches, and writing."""

import time
from collections.abc import Iterable
from contextlib import closing

from metacloak.cost.image_costs import estimate_write_seconds
from metacloak.progress import Operation, Progress, ProgressStage, ProgressTracker

_SETUP_FRACTIONS: dict[ProgressStage, float] = {"reading": 0.02, "preparing": 0.03}
"""The fractions of the stages that end before the optimizer's speed is known."""
_UNTIMED_WRITING_FRACTION = 0.1


class RunProgress:
    """Weights optimization and writing by their estimated times.

    The two need separate rates, because one runs on the device and the other on the host.

    Attributes:
        job_count: The number of subjects, which share the set-up fractions equally.
        format_name: The output format, for the estimate before any image has been written.
    """

    def __init__(self, tracker: ProgressTracker | None = None) -> None:
        """Report to `tracker`, which may be a child of another operation's tracker."""
        self.job_count, self.format_name = 1, "png"
        self._tracker = tracker or ProgressTracker()
        self._setup_fraction = 0.0
        self._image_count = self._pixel_count = self._written_pixel_count = 0
        self._optimized_count = self._write_seconds = 0.0
        self._seconds_per_image: float | None = None

    def add_images(self, sizes: Iterable[tuple[int, int]]) -> None:
        """Add images with these `sizes` to the work that is still to be optimized and written."""
        for width, height in sizes:
            self._image_count += 1
            self._pixel_count += width * height

    def remove_images(self, sizes: Iterable[tuple[int, int]]) -> None:
        """Undo `add_images` for images with these `sizes`, which need no cloak after all."""
        for width, height in sizes:
            self._image_count -= 1
            self._pixel_count -= width * height

    def advance_setup(self, stage: ProgressStage, image_count: int) -> Progress:
        """Count one of a job's `image_count` images as done in `stage`, reading or preparing."""
        self._setup_fraction += _SETUP_FRACTIONS[stage] / (self.job_count * image_count)
        return self.report(stage)

    def advance_writing(self, size: tuple[int, int], seconds: float) -> Progress:
        """Count an image of `size` as written, which took `seconds`."""
        self._written_pixel_count += size[0] * size[1]
        self._write_seconds += seconds
        return self.report("writing")

    def track_batch[T](self, operation: Operation[T], image_count: int) -> Operation[T]:
        """Run `operation`, which optimizes `image_count` images, and rescale its events."""
        earlier_count, timer = self._optimized_count, _BatchTimer()
        with closing(operation):
            while True:
                try:
                    event = next(operation)
                except StopIteration as stop:
                    result: T = stop.value
                    break
                batch_seconds = timer.estimate_total_seconds(event)
                if batch_seconds:
                    self._seconds_per_image = batch_seconds / image_count
                self._tracker.device = event.device or self._tracker.device
                self._optimized_count = earlier_count + event.fraction * image_count
                later_count = self._image_count - earlier_count - image_count
                if event.seconds_left is None:
                    yield self.report(event.stage, event.notice)
                else:
                    yield self._report(event.stage, event.notice, event.seconds_left, later_count)
        self._optimized_count = earlier_count + image_count
        return result

    def report(self, stage: ProgressStage, notice: str | None = None) -> Progress:
        """Return an event for the current status, with `stage` and `notice`."""
        return self._report(stage, notice, 0, self._image_count - self._optimized_count)

    def _report(
        self, stage: ProgressStage, notice: str | None, batch_seconds: float, later_count: float
    ) -> Progress:
        """The current batch needs `batch_seconds` more, and `later_count` images follow it."""
        seconds_left = None
        if self._seconds_per_image or (self._image_count and not later_count):
            unwritten_count = self._pixel_count - self._written_pixel_count
            seconds_left = batch_seconds + later_count * (self._seconds_per_image or 0)
            seconds_left += unwritten_count * self._get_write_seconds_per_pixel()
        fraction = 1 - (1 - self._setup_fraction) * (1 - self._compute_work_fraction())
        return self._tracker.report_estimate(stage, round(fraction, 9), seconds_left, notice)

    def _compute_work_fraction(self) -> float:
        """Return the completed fraction of optimization and writing together."""
        if not self._image_count:
            return 0
        writing_weight = _UNTIMED_WRITING_FRACTION
        if self._seconds_per_image:
            write_seconds = self._pixel_count * self._get_write_seconds_per_pixel()
            total_seconds = write_seconds + self._image_count * self._seconds_per_image
            writing_weight = write_seconds / total_seconds
        optimized_fraction = self._optimized_count / self._image_count
        written_fraction = self._written_pixel_count / self._pixel_count
        return (1 - writing_weight) * optimized_fraction + writing_weight * written_fraction

    def _get_write_seconds_per_pixel(self) -> float:
        if self._written_pixel_count:
            return self._write_seconds / self._written_pixel_count
        return estimate_write_seconds(1, self.format_name)


class _BatchTimer:
    """Estimates a batch's time without model loading, which may include a download."""

    def __init__(self) -> None:
        self._previous_stage: ProgressStage = "loading"
        self._previous_time = time.monotonic()
        self._preparation_seconds = self._optimization_seconds = self._start_fraction = 0.0

    def estimate_total_seconds(self, event: Progress) -> float | None:
        """Return the time of the whole batch, or None if `event` has no estimate.

        It includes the part that a resumed batch completed in an earlier run.
        """
        current_time = time.monotonic()
        seconds = current_time - self._previous_time
        if self._previous_stage == "preparing":
            self._preparation_seconds += seconds
        elif self._previous_stage != "loading":
            self._optimization_seconds += seconds
        if not self._optimization_seconds:
            self._start_fraction = event.fraction
        self._previous_stage, self._previous_time = event.stage, current_time
        if event.seconds_left is None or self._start_fraction >= 1:
            return None
        remainder_seconds = self._optimization_seconds + event.seconds_left
        return self._preparation_seconds + remainder_seconds / (1 - self._start_fraction)
