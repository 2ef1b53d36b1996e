"""Ray's executor, connection and privacy settings. Every Ray here runs on loopback only."""

import ipaddress
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
import pytest
import ray

import metacloak
from metacloak import InputError, MissingDependencyError, ModelError
from metacloak.evaluation.ray_connection import connect_to_ray
from metacloak.evaluation.ray_executor import MAX_RETRIES

CLUSTER_DOCS = (Path(__file__).parents[2] / "docs/cluster.md").read_text("utf-8")
TIMEOUT_SECONDS = 180  # only a hang takes this long
GRID = """
methods = ["clean", { preset = "standard", steps = 2, settings = { pool_steps = 2 } }]
victims = "lora"
purifiers = ["none", "broken"]
attacker = { steps = 3, pictures = 2, sampling_steps = 2 }
"""


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def get_child_processes(pid=None):
    return set(psutil.Process(pid).children(recursive=True))


def wait_for_workers(directory, count):
    """Return the process ids of the `blocking_task` calls, once `count` have started."""
    wait_until(lambda: len(list(directory.glob("*.pid"))) >= count)
    return {int(path.stem) for path in directory.glob("*.pid")}


def get_results(futures):
    return [future.result(TIMEOUT_SECONDS) for future in futures]


def assert_private(processes):
    """Assert that no process is one that contacts other hosts, and all sockets are on loopback."""
    command_names, endpoints = set(), []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            command_names |= {Path(argument).name for argument in process.cmdline()}
            for connection in process.net_connections():
                endpoints += filter(None, (connection.laddr, connection.raddr))
    assert {"gcs_server", "raylet"} <= command_names
    assert not {"dashboard.py", "monitor.py", "ray.util.client.server"} & command_names
    assert {ipaddress.ip_address(endpoint.ip).is_loopback for endpoint in endpoints} == {True}


def assert_connection_fails(address, device, error_type, message):
    with pytest.raises(error_type, match=message), connect_to_ray(address, device):
        pass


@pytest.fixture(scope="module", autouse=True)
def ray_directory():
    """Set the documented environment variables, hide real GPUs, and yield Ray's directory."""
    # The paths of pytest's temporary directories are too long for a Unix socket.
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as directory,
        pytest.MonkeyPatch.context() as patch,
    ):
        for assignment in re.search(r"^    export (.*)", CLUSTER_DOCS, re.MULTILINE)[1].split():
            patch.setenv(*assignment.split("="))
        patch.setenv("RAY_TMPDIR", directory)
        patch.setenv("RAY_AUTH_TOKEN", os.urandom(16).hex())
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("HF_HUB_OFFLINE", "1")  # importing bitsandbytes requests a kernel from the Hub
        patch.setenv("RAY_worker_niceness", "0")  # or a busy machine starves the workers
        patch.delenv("RAY_ADDRESS", raising=False)
        # A bug must fail a test, and not start a Ray that lacks the privacy settings.
        patch.setattr("ray._private.auto_init_hook.enable_auto_connect", False)
        yield Path(directory)


@pytest.fixture(autouse=True)
def enable_sigint():
    """A shell starts background jobs with SIGINT ignored."""
    original_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, original_handler)


@pytest.fixture
def blocking_task(tmp_path):
    """A task that writes its process id to `tmp_path`, and returns once `release` exists there."""

    def wait_for_release():
        (tmp_path / f"{os.getpid()}.pid").touch()
        while not (tmp_path / "release").exists():
            time.sleep(0.05)
        return os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"]

    return wait_for_release


@contextmanager
def start_node(head_address=None, gpu_count=0):
    """Run a `ray start` command from the docs, on loopback and free ports, with one CPU."""
    head_command, node_command = re.findall(r"^    (ray start .*)", CLUSTER_DOCS, re.MULTILINE)
    command = node_command.replace("10.0.0.1:6379", head_address) if head_address else head_command
    command = re.sub(r"--node-ip-address=\S+", "", command).replace("--port=6379", "--port=0")
    command += f" --block --num-cpus=1 --num-gpus={gpu_count} --object-store-memory={10**8}"
    command += " --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0"
    variables = os.environ | {
        "CUDA_VISIBLE_DEVICES": "0,1",  # Ray only counts them
        "METACLOAK_CACHE": tempfile.mkdtemp(dir=os.environ["RAY_TMPDIR"]),
        "RAY_health_check_initial_delay_ms": "0",
        "RAY_health_check_period_ms": "200",
    }
    with tempfile.NamedTemporaryFile("w") as log_file:
        process = subprocess.Popen(
            [sys.executable, "-m", "ray.scripts.scripts", *shlex.split(command)[1:]],
            env=variables,
            stdout=log_file,
            stderr=log_file,
        )
        try:
            read_log = Path(log_file.name).read_text
            wait_until(lambda: "block forever" in read_log() or process.poll() is not None)
            assert process.poll() is None, read_log()
            yield process
        finally:
            if process.poll() is None:
                for descendant in get_child_processes(process.pid):
                    with suppress(psutil.NoSuchProcess):
                        descendant.kill()
                process.kill()
            process.wait()


def test_connect_without_ray_names_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert_connection_fails("local", "cpu", MissingDependencyError, "pip install")


@pytest.mark.parametrize("device", ["cuda:1", "gpu"])
def test_connect_rejects_specific_device(device):
    assert_connection_fails("local", device, InputError, "CUDA_VISIBLE_DEVICES")


@pytest.mark.parametrize("address", ["127.0.0.1:{}", "127.0.0.1:port", "no-port", "", "auto"])
def test_connect_rejects_address_without_listener(address, monkeypatch):
    with socket.socket() as unlistened_socket:
        unlistened_socket.bind(("127.0.0.1", 0))
        port = unlistened_socket.getsockname()[1]
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{port}")
        assert_connection_fails(address.format(port), "cpu", InputError, "No Ray cluster")
    assert not ray.is_initialized()


def test_connect_rejects_non_member_node(monkeypatch):
    monkeypatch.setattr(ray._private.services, "find_node_ids", set)
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        assert_connection_fails(address, "cpu", InputError, "not a node")


def test_connect_fails_if_private_attribute_is_renamed(monkeypatch):
    start_api_server = ray._private.node.Node.start_api_server
    monkeypatch.delattr(ray._private.node.Node, "start_monitor")
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))
    assert_connection_fails("local", "cpu", AttributeError, "start_monitor")
    assert ray._private.node.Node.start_api_server is start_api_server


def test_local_ray_is_private_and_interrupt_restores_state(blocking_task, tmp_path, capfd):
    variables, sigterm_handler = dict(os.environ), signal.getsignal(signal.SIGTERM)
    other_processes = get_child_processes()
    with pytest.raises(KeyboardInterrupt), connect_to_ray("local", "auto") as executor:
        unfinished_future = executor.submit(blocking_task, True)
        wait_for_workers(tmp_path, 1)
        processes = get_child_processes() - other_processes
        assert_private(processes)
        assert os.environ["RAY_AUTH_TOKEN"] != variables["RAY_AUTH_TOKEN"]
        assert_connection_fails("local", "cuda", InputError, "has no GPU")
        signal.raise_signal(signal.SIGINT)
    wait_until(lambda: not any(map(is_alive, processes)))
    assert isinstance(unfinished_future.exception(0), ModelError)
    assert (dict(os.environ), signal.getsignal(signal.SIGTERM)) == (variables, sigterm_handler)
    assert capfd.readouterr() == ("", "")
    with pytest.raises(RuntimeError, match="closed"):
        executor.submit(os.getpid, False)


def test_interrupt_during_start_leaves_no_process(monkeypatch):
    other_processes, processes = get_child_processes(), set()
    start_processes = ray._private.node.Node.start_ray_processes

    def start_and_interrupt(node):
        start_processes(node)
        processes.update(get_child_processes() - other_processes)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(ray._private.node.Node, "start_ray_processes", start_and_interrupt)
    with pytest.raises(KeyboardInterrupt), connect_to_ray("local", "cpu"):
        pytest.fail("SIGINT was lost")
    assert processes and not any(map(is_alive, processes))


class TestCluster:
    """These tests share a head node with one CPU and two declared GPUs."""

    @pytest.fixture(scope="class")
    @classmethod
    def head_process(cls):
        with start_node(gpu_count=2) as process:
            yield process

    @pytest.fixture
    def address(self, head_process, ray_directory):
        return (ray_directory / "ray/ray_current_cluster").read_text().strip()

    def test_only_accelerator_tasks_reserve_gpus(self, address, blocking_task, tmp_path):
        with connect_to_ray(address, "auto") as executor:
            futures = [executor.submit(blocking_task, True) for _ in range(2)]
            wait_for_workers(tmp_path, 2)
            cpu_future = executor.submit(lambda: dict(os.environ), False)
            variables = cpu_future.result(TIMEOUT_SECONDS)  # while both GPUs are reserved
            assert (variables["OMP_NUM_THREADS"], variables["CUDA_VISIBLE_DEVICES"]) == ("1", "")
            (tmp_path / "release").touch()
            assert sorted(gpu for _, gpu in get_results(futures)) == ["0", "1"]
            gpu_pids = wait_for_workers(tmp_path, 2)
            wait_until(lambda: not any(map(psutil.pid_exists, gpu_pids)))  # no process is reused

    def test_task_failures_are_isolated(self, address, tmp_path):
        def crash_worker():
            (tmp_path / f"{os.getpid()}.pid").touch()
            os.kill(os.getpid(), signal.SIGKILL)

        with connect_to_ray(address, "cpu") as executor, socket.socket() as unpicklable:
            calls = crash_worker, partial(id, unpicklable), lambda: 1 / 0
            futures = [executor.submit(call, False) for call in calls]
            error_types = ModelError, TypeError, ZeroDivisionError
            for future, error_type in zip(futures, error_types, strict=True):
                assert isinstance(future.exception(TIMEOUT_SECONDS), error_type)
            content = os.urandom(20 * 2**20)
            assert get_results([executor.submit(lambda: content, False)]) == [content]
        assert len(wait_for_workers(tmp_path, 1)) == 1 + MAX_RETRIES

    def test_task_moves_when_node_dies(self, address, head_process, blocking_task, tmp_path):
        with connect_to_ray(address, "cpu") as executor:
            futures = [executor.submit(blocking_task, True) for _ in range(2)]
            head_pids = wait_for_workers(tmp_path, 1)
            with start_node(address) as node_process:
                assert len(wait_for_workers(tmp_path, 2)) == executor.worker_count == 2
                assert_private(
                    get_child_processes(head_process.pid) | get_child_processes(node_process.pid)
                )
            (tmp_path / "release").touch()
            assert {pid for pid, _ in get_results(futures)} == head_pids
            wait_until(lambda: executor.worker_count == 1)

    def test_existing_connection_stays_open(self, address, blocking_task, tmp_path, monkeypatch):
        monkeypatch.setenv("RAY_ADDRESS", address)
        with connect_to_ray("auto", "cpu") as outer_executor:
            with connect_to_ray(address, "cpu") as inner_executor:
                inner_executor.submit(blocking_task, False)
                (pid,) = wait_for_workers(tmp_path, 1)
            wait_until(lambda: not psutil.pid_exists(pid))
            assert_connection_fails("127.0.0.1:0", "cpu", InputError, "is connected to Ray")
            assert outer_executor.worker_count == 1
            ray.shutdown()
            with pytest.raises(RuntimeError, match="closed"):
                outer_executor.submit(os.getpid, False)

    def test_connect_rejects_wrong_token(self, address, monkeypatch):
        monkeypatch.setenv("RAY_AUTH_TOKEN", "wrong")
        assert_connection_fails(address, "cpu", InputError, "token")

    def test_bench_on_ray_equals_local_bench(self, address, tmp_path, monkeypatch):
        @metacloak.register("purifier", "broken")
        def raise_error(image, generator):
            raise ZeroDivisionError("injected")

        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
        grid_path = tmp_path / "grid.toml"
        grid_path.write_text(GRID)
        options = {"model": "mini", "count": 1, "device": "cpu"}
        remote = metacloak.bench(grid_path, tmp_path / "remote", ray=address, **options)
        local = metacloak.bench(grid_path, tmp_path / "local", **options)
        assert [bool(record.scores) for record in local.records] == [True, True, False, False]
        assert local.records[0].scores != local.records[1].scores
        assert all("in raise_error" in record.traceback for record in remote.failed)
        varying_fields = {"seconds", "traceback"}
        for actual, expected in zip(remote.records, local.records, strict=True):
            expected_fields = expected.model_dump(exclude=varying_fields)
            assert actual.model_dump(exclude=varying_fields) == expected_fields
