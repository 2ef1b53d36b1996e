"""Run stages as Ray tasks."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from metacloak.dependencies import import_extra
from metacloak.errors import InputError, ModelError

MAX_RETRIES = 2
"""How many times Ray resubmits a task whose worker or node died."""

_CPU_TASK_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


class RayExecutor:
    """A `StageExecutor` on the Ray cluster to which this process is connected."""

    def __init__(self, device: str) -> None:
        """Use the cluster's GPUs, unless `device` is `cpu`, or is not `cuda` and there are none."""
        self._ray = import_extra("ray", "ray")
        self._is_closed = False
        self._pending_futures: dict[Any, Future[Any]] = {}
        """By the `ObjectRef` of the task."""
        resources = self._get_resources()
        uses_gpu = device == "cuda" or (device != "cpu" and "GPU" in resources)
        self._accelerator_resource = "GPU" if uses_gpu else "CPU"
        for resource in self._accelerator_resource, "CPU":
            if resource not in resources:
                raise InputError(
                    f"The Ray cluster has no {resource}, which `device={device}` requires.",
                    hint=f"Add a node that has a {resource}.",
                )
        self._cpu_task = self._ray.remote(
            num_cpus=1, max_retries=MAX_RETRIES, runtime_env={"env_vars": _CPU_TASK_ENVIRONMENT}
        )(_run_call)
        self._accelerator_task = self._cpu_task
        if uses_gpu:
            # CUDA keeps a process on its first GPU, so each task needs a new process.
            self._accelerator_task = self._ray.remote(
                num_cpus=0, num_gpus=1, max_calls=1, max_retries=MAX_RETRIES
            )(_run_call)

    @property
    def worker_count(self) -> int:
        """The current number of GPUs, or of CPUs if no GPU is used."""
        return int(self._get_resources().get(self._accelerator_resource, 0))

    def submit[T](self, call: Callable[[], T], uses_accelerator: bool) -> Future[T]:
        """Start a task, whose future fails with `ModelError` once its retries are exhausted.

        Args:
            call: The function to run. It must be picklable.
            uses_accelerator: Whether the task reserves a GPU. Otherwise it reserves one CPU.
        """
        self._verify_connection()
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        task = self._accelerator_task if uses_accelerator else self._cpu_task
        try:
            object_ref = task.remote(call)
        except TypeError as error:  # `call` cannot be pickled
            future.set_exception(error)
            return future
        self._pending_futures[object_ref] = future
        object_ref.future().add_done_callback(partial(self._complete_future, object_ref))
        return future

    def close(self) -> None:
        """Cancel the unfinished tasks, and fail their futures."""
        self._is_closed = True
        for object_ref in list(self._pending_futures):
            future = self._pending_futures.pop(object_ref, None)
            if future is None:  # Ray's callback thread completed it meanwhile
                continue
            future.set_exception(ModelError("The connection to Ray closed during the stage."))
            if self._ray.is_initialized():
                self._ray.cancel(object_ref, force=True)

    def _complete_future(self, object_ref: Any, ray_future: Future[Any]) -> None:
        future = self._pending_futures.pop(object_ref, None)
        if future is None:  # `close` has failed it
            return
        error, exceptions = ray_future.exception(), self._ray.exceptions
        crashes = (
            exceptions.WorkerCrashedError,
            exceptions.NodeDiedError,
            exceptions.LocalRayletDiedError,
            exceptions.OutOfMemoryError,
        )
        if error is None:
            future.set_result(ray_future.result())
        elif isinstance(error, crashes):
            crash_error = ModelError(
                f"The stage's Ray worker died, and Ray stopped retrying ({type(error).__name__}).",
                hint="Check that every node has enough memory and this version of metacloak.",
            )
            crash_error.__cause__ = error
            future.set_exception(crash_error)
        else:
            future.set_exception(error)

    def _get_resources(self) -> dict[str, float]:
        self._verify_connection()
        resources: dict[str, float] = self._ray.cluster_resources()
        return resources

    def _verify_connection(self) -> None:
        """Without a connection, a call into Ray would start one that lacks the privacy settings."""
        if self._is_closed or not self._ray.is_initialized():
            raise RuntimeError("The connection to the Ray cluster is closed.")


def _run_call[T](call: Callable[[], T]) -> T:
    return call()
