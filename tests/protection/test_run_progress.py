"""Fractions and estimates on a simulated clock, for which the true remaining time is known."""

from types import SimpleNamespace

import pytest

from metacloak.progress import ProgressTracker, Workload
from metacloak.protection.run_progress import RunProgress

SIZE = 4000, 3000
STEP_COUNT = 10


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0.0, monotonic=lambda: clock.seconds)
    for module_name in "metacloak.progress", "metacloak.protection.run_progress":
        monkeypatch.setattr(f"{module_name}.time", clock)
    monkeypatch.setattr(
        "metacloak.protection.run_progress.estimate_write_seconds",
        lambda pixel_count, _: 3 * pixel_count / (SIZE[0] * SIZE[1]),
    )
    return clock


def simulate_batch(clock, step_seconds, resumed_step_count):
    tracker = ProgressTracker()
    tracker.set_workloads({"image step": Workload(STEP_COUNT, 1)})
    tracker.completed_counts["image step"] = resumed_step_count
    yield tracker.report("crafting")
    for _ in range(resumed_step_count, STEP_COUNT):
        clock.seconds += step_seconds
        yield tracker.advance("image step")


def simulate_run(clock, progress, batch_sizes, step_seconds, write_seconds, resumed_step_count=0):
    """Yield the events of a run in which each image adds `step_seconds` to a step."""
    image_count = sum(batch_sizes)
    for _ in range(image_count):
        yield progress.advance_setup("reading", image_count)
    progress.add_images([SIZE] * image_count)
    yield progress.report("loading")
    clock.seconds += 1000  # a download, which must not inflate the estimate
    for batch_size in batch_sizes:
        batch = simulate_batch(clock, batch_size * step_seconds, resumed_step_count)
        yield from progress.track_batch(batch, batch_size)
        resumed_step_count = 0
        for _ in range(batch_size):
            clock.seconds += write_seconds
            yield progress.advance_writing(SIZE, write_seconds)


@pytest.mark.parametrize("resumed_step_count", [0, 6])
@pytest.mark.parametrize("step_seconds", [0.01, 100])
def test_estimate_is_exact_once_both_rates_are_measured(clock, step_seconds, resumed_step_count):
    run = simulate_run(clock, RunProgress(), [4, 4, 1], step_seconds, 5, resumed_step_count)
    events = [(clock.seconds, event) for event in run]
    first_write_index = [event.stage for _, event in events].index("writing")
    for seconds, event in events[first_write_index:]:
        assert event.seconds_left == pytest.approx(clock.seconds - seconds, abs=1e-6)
    fractions = [event.fraction for _, event in events]
    assert fractions == sorted(fractions) and fractions[-1] == 1


def test_first_estimate_includes_writing_and_later_batches(clock):
    run = simulate_run(clock, RunProgress(), [2, 2], step_seconds=1, write_seconds=5)
    first_estimate = next(event.seconds_left for event in run if event.seconds_left)
    assert first_estimate == pytest.approx(4 * STEP_COUNT - 2 + 4 * 3)


def test_fraction_gives_writing_its_share_of_the_time(clock):
    events = list(simulate_run(clock, RunProgress(), [1, 1], step_seconds=0.5, write_seconds=5))
    last_step = [event for event in events if event.stage == "crafting"][-1]
    assert last_step.fraction == pytest.approx(0.75, abs=0.01)


def test_events_of_a_child_tracker_describe_the_parent(clock):
    parent = ProgressTracker()
    child, _ = parent.create_child(1), parent.create_child(3)
    *_, last_event = simulate_run(clock, RunProgress(child), [2], step_seconds=1, write_seconds=1)
    assert last_event.fraction == 0.25
