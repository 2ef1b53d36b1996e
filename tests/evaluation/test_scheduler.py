import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from PIL import Image

from metacloak import MetaCloakError
from metacloak.evaluation.scheduler import (
    StageScheduler,
    find_uncached_stages,
    run_stages,
    run_uncached_stage,
)
from metacloak.evaluation.stage_cache import Stage, StageCache, StageOutput
from metacloak.progress import ProgressTracker, Workload


class ThreadExecutor:
    """A `StageExecutor` whose workers are threads."""

    worker_count = 2

    def __init__(self, pool):
        self._pool = pool

    def submit(self, call, uses_accelerator):
        return self._pool.submit(call)


@pytest.fixture(params=["local", "executor"])
def executor(request):
    with ThreadPoolExecutor(ThreadExecutor.worker_count) as pool:
        yield ThreadExecutor(pool) if request.param == "executor" else None


@pytest.fixture
def stage_cache(tmp_path):
    return StageCache(tmp_path)


@pytest.fixture
def calls():
    """The key of each stage that has run, in order."""
    return []


@pytest.fixture
def make_stage(calls):
    """Return a function that makes a stage whose pixel value is 1 plus that of each input."""

    def sum_inputs(key, progress, *inputs):
        calls.append(key)
        progress.set_workloads({"training step": Workload(2, 1.0)})
        yield progress.advance("training step")
        if key == "failing":
            raise KeyError("missing weight")
        value = 1 + sum(output.images[0].getpixel((0, 0))[0] for output in inputs)
        return StageOutput([Image.new("RGB", (8, 8), (value, 0, 0))], {"value": value})

    return lambda key, *dependencies: Stage(key, partial(sum_inputs, key), dependencies)


def run_scheduler(targets, stage_cache, executor=None):
    """Run `targets`, assert that progress rises to 1, and return the failures."""
    stages = find_uncached_stages(targets, stage_cache)
    scheduler = StageScheduler(stages, stage_cache, ProgressTracker())
    fractions = [event.fraction for event in scheduler.run(executor)]
    assert fractions == sorted(fractions) and (not stages or fractions[-1] == 1)
    return scheduler.failures


def test_scheduler_runs_shared_dependency_once_and_reuses_outputs(
    make_stage, calls, stage_cache, executor
):
    left, right = make_stage("left", make_stage("root")), make_stage("right", make_stage("root"))
    target = make_stage("target", left, right)
    for _ in range(2):
        assert run_scheduler([target, left], stage_cache, executor) == {}
        assert sorted(calls) == ["left", "right", "root", "target"]
    assert stage_cache.load_output(target).metadata["value"] == 5


def test_scheduler_continues_after_failure_and_skips_dependents(
    make_stage, calls, stage_cache, executor
):
    failing, independent = make_stage("failing"), make_stage("independent")
    dependent = make_stage("dependent", make_stage("middle", failing))
    failures = run_scheduler([independent, dependent], stage_cache, executor)
    assert {stage.key for stage in failures} == {"failing", "middle", "dependent"}
    assert sorted(calls) == ["failing", "independent"]
    assert failures[dependent].message == "KeyError: 'missing weight'"
    assert "in sum_inputs" in failures[dependent].traceback
    assert independent in stage_cache and failing not in stage_cache


def test_cpu_stage_does_not_occupy_an_accelerator(stage_cache):
    barrier = threading.Barrier(ThreadExecutor.worker_count + 1, timeout=10)

    def wait_for_other_stages(progress):
        barrier.wait()
        yield progress.report()
        return StageOutput([], {})

    stages = [
        Stage(str(index), wait_for_other_stages, uses_accelerator=index > 0)
        for index in range(barrier.parties)
    ]
    with ThreadPoolExecutor(barrier.parties) as pool:
        assert not run_scheduler(stages, stage_cache, ThreadExecutor(pool))


def test_run_stages_raises_first_failure(make_stage, calls, stage_cache):
    targets = [make_stage("failing"), make_stage("later")]
    with pytest.raises(KeyError):
        list(run_stages(targets, stage_cache, ProgressTracker()))
    assert calls == ["failing"]


def test_uncached_stage_raises_its_failure(make_stage, executor):
    assert run_uncached_stage(make_stage("root"), executor).metadata["value"] == 1
    with pytest.raises(MetaCloakError if executor else KeyError, match="missing weight"):
        run_uncached_stage(make_stage("failing"), executor)


@pytest.mark.parametrize(
    ("filename", "damage_content"),
    [
        ("0.png", lambda content: content[:-20]),
        ("0.png", lambda content: content[:45] + bytes([content[45] ^ 1]) + content[46:]),
        ("0.png", lambda content: bytes(len(content))),
        ("facts.json", lambda content: content[:-1]),
        ("facts.json", lambda _: b"[]"),
    ],
    ids=["truncated", "flipped bit", "zeroed", "invalid JSON", "wrong JSON type"],
)
def test_scheduler_recomputes_damaged_dependency(
    make_stage, calls, stage_cache, filename, damage_content
):
    middle = make_stage("middle", make_stage("root"))
    run_scheduler([middle], stage_cache)
    path = stage_cache.directory / "middle" / filename
    path.write_bytes(damage_content(path.read_bytes()))
    target = make_stage("target", middle)
    assert run_scheduler([target], stage_cache) == {}
    assert calls == ["root", "middle", "middle", "target"]
    assert stage_cache.load_output(target).metadata["value"] == 3
