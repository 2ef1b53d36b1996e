import json
import platform
import shutil
import socket
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import psutil
import pytest
import torch
from typer.testing import CliRunner

from metacloak import PRESETS, ModelError, mini
from metacloak.cli.main import app
from metacloak.cost import estimates
from metacloak.cost.throughput import Throughput
from metacloak.diffusion import devices
from metacloak.diffusion.architectures import write_configs
from metacloak.diffusion.model_files import ALIASES
from metacloak.doctor import diagnose


@pytest.fixture(autouse=True)
def make_snapshot(tmp_path, monkeypatch):
    """Empty the hub's cache, block the network, and return a factory of snapshot paths."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    for owner, name in (socket, "getaddrinfo"), (socket.socket, "connect"):
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("it used the network"))

    def make_directory(repository):
        root = tmp_path / "hub" / f"models--{repository.replace('/', '--')}"
        (root / "refs").mkdir(parents=True)
        (root / "refs" / "main").write_text("a" * 40)
        return root / "snapshots" / ("a" * 40)

    return make_directory


def run_doctor(*arguments):
    return CliRunner().invoke(app, ["doctor", *arguments], catch_exceptions=False)


def test_doctor_checks_the_surrogates_of_a_cached_model_against_host_memory(
    make_snapshot, monkeypatch
):
    shutil.copytree(mini.MODEL, make_snapshot("someone/small"))
    host_memory = psutil.virtual_memory()._replace(available=10**6)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host_memory)
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=0))
    monkeypatch.setattr("metacloak.doctor.estimates.RUNTIME_OVERHEAD_BYTES", -(10**12))
    result = run_doctor("--model", "someone/small", "--device", "cpu", "--json")
    report = json.loads(result.stdout)
    presets = {estimate["preset"]: estimate for estimate in report["presets"]}
    assert (report["format"], report["machine"]["host_free_bytes"]) == (1, 10**6)
    assert list(presets) == list(PRESETS)
    assert all(p["seconds"] > 0 and p["peak_memory_bytes"] > 10**6 for p in presets.values())
    assert presets["standard"]["fits"] and not presets["paper"]["fits"]
    assert "main memory" in presets["paper"]["shortage"]
    assert "No run was timed" in result.stderr


@pytest.mark.parametrize(("free_gigabytes", "expected"), [(7, "fits"), (3, "does not fit")])
def test_doctor_checks_presets_against_free_gpu_memory(monkeypatch, free_gigabytes, expected):
    for name, value in {
        "device_count": 1,
        "get_device_name": "Some Card",
        "get_device_capability": (7, 5),
        "mem_get_info": (free_gigabytes * 10**9, 8 * 10**9),
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    monkeypatch.setattr(devices, "_run_test_kernel", lambda _: None)
    monkeypatch.setattr(estimates, "measure_throughput", lambda *_: Throughput(1e-13, 0, 0, 0))
    lines = [" ".join(line.split()) for line in run_doctor().stdout.splitlines()]
    rows = {line.partition(" ")[0]: line for line in lines}
    assert lines[0].startswith("Device: cuda:0 (Some Card), float16")
    assert f"Device memory: {free_gigabytes}.0 GB free of 8.0 GB" in lines
    assert rows["standard"].startswith("standard sd15 about ") and rows["standard"].endswith(
        expected
    )
    assert rows["paper"].startswith("paper sd21") and rows["paper"].endswith("does not fit")
    assert any("Not enough memory for paper" in line for line in lines)
    assert not any("no GPU" in line or "The preset laptop takes" in line for line in lines)


def test_doctor_names_a_faster_preset_on_a_slow_device(monkeypatch):
    monkeypatch.setattr(estimates, "measure_throughput", lambda *_: Throughput(5e-12, 0, 0, 0))
    assert "The preset laptop takes about" in run_doctor("--device", "cpu").stdout


@pytest.mark.parametrize("model", ["sd-vae", str(mini.MODEL / "vae")], ids=["alias", "directory"])
def test_diagnose_applies_a_bare_vae_to_laptop_only(model):
    diagnosis = diagnose(model, "cpu")
    models = {estimate.preset: estimate.model for estimate in diagnosis.presets}
    assert (models["laptop"], models["standard"], models["paper"]) == (model, "sd15", "sd21")
    assert f"{model} is a VAE alone" in diagnosis.advice[0]


@pytest.mark.parametrize(
    ("system", "expected"), [("Windows", "CPU-only"), ("Darwin", "arm64 Python")]
)
def test_diagnose_gives_install_advice_for_the_platform(monkeypatch, system, expected):
    monkeypatch.setattr("metacloak.doctor.system.choose_device", lambda _: torch.device("cpu"))
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(torch.version, "cuda", None)
    assert expected in diagnose(estimate=False).advice[0]


def test_diagnose_reports_the_cache_state_of_each_model(make_snapshot, monkeypatch):
    shutil.copytree(mini.MODEL, make_snapshot(ALIASES["sd15"]))
    shutil.copytree(mini.MODEL, make_snapshot("someone/tuned"))
    write_configs(make_snapshot(ALIASES["sdxl"]), "sdxl")
    unsupported = make_snapshot("someone/other")
    unsupported.mkdir(parents=True)
    (unsupported / "model_index.json").write_text("{}")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**9))
    diagnosis = diagnose("sdxl", estimate=False)
    states = {model.name: model.state for model in diagnosis.models}
    expected = {"sd15": "cached", "sdxl": "incomplete", "sd21": "absent", "mini": "bundled"}
    assert states.items() >= expected.items()
    assert states.keys() - ALIASES.keys() == {"someone/tuned"}
    assert any("6.9 GB" in advice and "too little space" in advice for advice in diagnosis.advice)
    assert not any("not cached" in advice for advice in diagnose(estimate=False).advice)


def test_diagnose_rejects_an_uncached_model_and_an_absent_device(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    with pytest.raises(ModelError, match="downloads nothing"):
        diagnose("someone/absent")
    result = run_doctor("--device", "cuda:99")
    assert result.exit_code == 1 and "no device 'cuda:99'" in result.stderr


def test_diagnose_gives_an_install_command_for_each_incomplete_extra(tmp_path, monkeypatch):
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    requirements_by_extra = dict.fromkeys(project["optional-dependencies"], ("torch>=2",))
    requirements_by_extra["heic"] = "torch>=2", "pillow>=999", "not-installed"
    lines = ["Name: metacloak", "Version: 1", "Requires-Dist: no-extra"]
    for extra, requirements in requirements_by_extra.items():
        lines += [f"Provides-Extra: {extra}"]
        lines += [f"Requires-Dist: {line}; extra == '{extra}'" for line in requirements]
    distribution = tmp_path / "metacloak-1.dist-info"
    distribution.mkdir()
    (distribution / "METADATA").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(tmp_path)
    diagnosis = diagnose(estimate=False)
    assert {extra.name for extra in diagnosis.extras} == requirements_by_extra.keys() - {"dev"}
    assert not any(extra.purpose.startswith("the extra") for extra in diagnosis.extras)
    commands = [advice for advice in diagnosis.advice if "pip install" in advice]
    assert commands == ["For HEIC photos: pip install 'pillow>=999' not-installed"]


@pytest.mark.parametrize(
    ("driver", "expected"), [(None, "more slowly"), ("nvidia-smi", "CUDA build")]
)
def test_diagnose_without_a_gpu_gives_advice_for_the_driver(monkeypatch, driver, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.setattr(shutil, "which", lambda _: driver)
    assert expected in diagnose(estimate=False).advice[0]


def test_doctor_help_imports_neither_torch_nor_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "metacloak", "doctor", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--no-estimate" in result.stdout
    assert "torch" not in result.stderr and "numpy" not in result.stderr
