"""Run the stages that are not cached, in dependency order, in this process or on an executor."""

import heapq
import logging
import traceback
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from graphlib import TopologicalSorter
from typing import NamedTuple, Protocol

from metacloak.errors import MetaCloakError
from metacloak.evaluation.stage_cache import Stage, StageCache, StageOutput
from metacloak.plugins import PluginTable, export_plugins, import_plugins
from metacloak.progress import (
    Operation,
    Progress,
    ProgressStage,
    ProgressTracker,
    run_to_completion,
)

POLL_INTERVAL_SECONDS = 1
logger = logging.getLogger(__name__)


class StageExecutor(Protocol):
    """Runs calls in other processes."""

    @property
    def worker_count(self) -> int: ...

    def submit[T](self, call: Callable[[], T], uses_accelerator: bool) -> Future[T]: ...


class StageFailure(NamedTuple):
    """An exception as text, which can cross processes."""

    message: str
    traceback: str

    @classmethod
    def from_exception(cls, error: BaseException) -> StageFailure:
        message = (
            str(error) if isinstance(error, MetaCloakError) else f"{type(error).__name__}: {error}"
        )
        return cls(message, "".join(traceback.format_exception(error)))


def find_uncached_stages(targets: Iterable[Stage], cache: StageCache) -> list[Stage]:
    """Return the stages that `targets` need and `cache` lacks, each after its dependencies.

    A cached stage that one of them will read is verified first, and included if it is damaged.
    """
    stages = _sort_with_dependencies(targets)
    uncached, inputs = [], set[Stage]()
    for stage in reversed(stages):
        if stage in inputs:
            cache.discard_if_damaged(stage)
        if stage not in cache:
            uncached.append(stage)
            inputs.update(stage.dependencies)
    return uncached[::-1]


def discard_damaged_stages(targets: Iterable[Stage], cache: StageCache) -> None:
    """Verify every stored image of `targets` and their dependencies in `cache`."""
    for stage in _sort_with_dependencies(targets):
        cache.discard_if_damaged(stage)


def run_stages(
    targets: Iterable[Stage], cache: StageCache, progress: ProgressTracker
) -> Generator[Progress]:
    """Compute the `targets` that `cache` lacks in this process, and raise the first failure."""
    stages = find_uncached_stages(targets, cache)
    yield from StageScheduler(stages, cache, progress, stop_on_failure=True).run()


def run_uncached_stage(stage: Stage, executor: StageExecutor | None = None) -> StageOutput:
    """Return the output of `stage`, which has no dependencies, without storing it."""
    if executor is None:
        return run_to_completion(stage.function(ProgressTracker()))
    call = partial(_run_in_worker, stage.function, [], export_plugins())
    result = executor.submit(call, stage.uses_accelerator).result()
    if isinstance(result, StageFailure):
        logger.error("Stage %s failed:\n%s", stage.key, result.traceback)
        raise MetaCloakError(result.message)
    return result


class StageScheduler:
    """Runs `stages` as nearly as possible in their order, and saves each output to `cache`."""

    def __init__(
        self,
        stages: Sequence[Stage],
        cache: StageCache,
        progress: ProgressTracker,
        *,
        stop_on_failure: bool = False,
        progress_stage: ProgressStage | None = None,
    ) -> None:
        """Prepare the run.

        Args:
            stages: The result of `find_uncached_stages`.
            cache: Holds every dependency that is not in `stages`.
            progress: Gets a child for each stage, weighted by its cost.
            stop_on_failure: Raise a stage's exception, in place of recording it in `failures`.
            progress_stage: The stage of every event. Default: each stage's own.
        """
        self.failures: dict[Stage, StageFailure] = {}
        """For each stage that failed, or that depends on one that did, the cause."""
        self._stages, self._cache, self._progress = stages, cache, progress
        self._stop_on_failure = stop_on_failure
        self._trackers = {
            stage: progress.create_child(stage.cost, progress_stage or stage.progress_stage)
            for stage in stages
        }

    def run(self, executor: StageExecutor | None = None) -> Generator[Progress]:
        """Run every stage on `executor`, or in this process if it is None."""
        return self._run_remotely(executor) if executor else self._run_locally()

    def _run_locally(self) -> Generator[Progress]:
        for stage in self._stages:
            if self._inherit_failure(stage):
                continue
            inputs = self._load_inputs(stage)
            result: StageOutput | StageFailure
            try:
                result = yield from stage.function(self._trackers[stage], *inputs)
            except Exception as error:  # a model, a library or a plugin can raise any type
                if self._stop_on_failure:
                    raise
                result = StageFailure.from_exception(error)
            yield self._record_result(stage, result)
        yield self._progress.report()  # includes the stages that inherited a failure

    def _run_remotely(self, executor: StageExecutor) -> Generator[Progress]:
        indices = {stage: index for index, stage in enumerate(self._stages)}
        sorter = TopologicalSorter({s: indices.keys() & s.dependencies for s in self._stages})
        sorter.prepare()
        # One heap for each value of `uses_accelerator`, so that a CPU stage leaves no GPU idle.
        ready_indices: dict[bool, list[int]] = {True: [], False: []}
        running: dict[Future[StageOutput | StageFailure], Stage] = {}
        had_workers = True
        while sorter.is_active():
            for stage in sorter.get_ready():
                heapq.heappush(ready_indices[stage.uses_accelerator], indices[stage])
            worker_count = executor.worker_count
            for uses_accelerator, heap in ready_indices.items():
                busy_count = sum(s.uses_accelerator == uses_accelerator for s in running.values())
                while heap and busy_count < max(worker_count, 1):
                    stage = self._stages[heapq.heappop(heap)]
                    if self._inherit_failure(stage):
                        sorter.done(stage)
                    else:
                        running[self._submit_stage(stage, executor)] = stage
                        busy_count += 1
            notice = "The cluster has no worker. Waiting for one to join."
            yield self._progress.report(notice=notice if had_workers and not worker_count else None)
            had_workers = worker_count > 0
            for future in wait(running, POLL_INTERVAL_SECONDS, FIRST_COMPLETED).done:
                stage, error = running.pop(future), future.exception()
                yield self._record_result(
                    stage, StageFailure.from_exception(error) if error else future.result()
                )
                sorter.done(stage)

    def _submit_stage(
        self, stage: Stage, executor: StageExecutor
    ) -> Future[StageOutput | StageFailure]:
        call = partial(_run_in_worker, stage.function, self._load_inputs(stage), export_plugins())
        return executor.submit(call, stage.uses_accelerator)

    def _load_inputs(self, stage: Stage) -> list[StageOutput]:
        return [self._cache.load_output(dependency) for dependency in stage.dependencies]

    def _inherit_failure(self, stage: Stage) -> bool:
        """Fail `stage` if one of its dependencies failed, and return whether one did."""
        for dependency in stage.dependencies:
            if dependency in self.failures:
                self.failures[stage] = self.failures[dependency]
                self._trackers[stage].finish()
                return True
        return False

    def _record_result(self, stage: Stage, result: StageOutput | StageFailure) -> Progress:
        if isinstance(result, StageOutput):
            self._cache.save_output(stage, result)
            return self._trackers[stage].finish()
        self.failures[stage] = result
        logger.error("Stage %s failed:\n%s", stage.key, result.traceback)
        return self._trackers[stage].finish(
            notice=f"A stage failed, and the others continue: {result.message}"
        )


def _sort_with_dependencies(targets: Iterable[Stage]) -> list[Stage]:
    """Return `targets` in order, each preceded by its dependencies, without duplicates."""
    ordered: dict[Stage, None] = {}

    def visit_stage(stage: Stage) -> None:
        if stage not in ordered:
            for dependency in stage.dependencies:
                visit_stage(dependency)
            ordered[stage] = None

    for target in targets:
        visit_stage(target)
    return list(ordered)


def _run_in_worker(
    function: Callable[..., Operation[StageOutput]],
    inputs: Sequence[StageOutput],
    plugins: PluginTable,
) -> StageOutput | StageFailure:
    """Return a failure as text, because an exception may not be picklable."""
    import_plugins(plugins)
    try:
        return run_to_completion(function(ProgressTracker(), *inputs))
    except Exception as error:  # a model, a library or a plugin can raise any type
        return StageFailure.from_exception(error)
