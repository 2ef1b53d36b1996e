"""CUDA and MPS are mocked throughout: only the CPU computes."""

import psutil
import pytest
import torch
from typer.testing import CliRunner

import metacloak
from metacloak import InputError, ModelError, mini
from metacloak.cli.main import app
from metacloak.diffusion import devices
from metacloak.diffusion.gradients import GradientRunner
from metacloak.protection.config import ProtectConfig

CPU, CUDA, MPS = map(torch.device, ("cpu", "cuda", "mps"))


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("The NVIDIA driver on your system is too old (found version 12020). Please", "Update the"),
        ("CUDA error: no kernel image is available for execution\nDetails", "1060 is sm_61"),
        ("CUDA error: out of memory", "memory is full"),
        ("CUDA error: unknown error", "unknown error"),
    ],
)
def test_unusable_gpu_is_reported_with_its_cause(monkeypatch, tmp_path, message, expected):
    def raise_error(_):
        raise RuntimeError(message)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GTX 1060")
    monkeypatch.setattr(devices, "_run_test_kernel", raise_error)
    arguments = [str(mini.SAMPLES / "subject-1"), "-o", str(tmp_path), "--model", "mini"]
    result = CliRunner().invoke(app, ["protect", *arguments], catch_exceptions=False)
    assert result.exit_code == 1
    assert expected in result.stderr and "--device cpu" in result.stderr
    assert "cannot be loaded" not in result.stderr
    diagnosis = metacloak.diagnose(estimate=False)
    assert diagnosis.machine.device == "cpu" and expected in diagnosis.advice[0]
    with pytest.raises(ModelError, match=expected):
        metacloak.diagnose(device="cuda", estimate=False)


@pytest.mark.parametrize(
    ("name", "major", "expected"),
    [
        ("NVIDIA GeForce GTX 1660 SUPER", 7, torch.float32),
        ("Quadro T2000 with Max-Q Design", 7, torch.float32),
        ("NVIDIA GeForce MX450", 7, torch.float32),
        ("Tesla T4", 7, torch.float16),
        ("Quadro RTX 5000", 7, torch.float16),
        ("NVIDIA GeForce GTX 1080", 6, torch.float32),
        ("NVIDIA RTX A2000", 8, torch.bfloat16),
    ],
)
def test_auto_precision_avoids_broken_float16(monkeypatch, name, major, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    assert devices.choose_dtype(CUDA) == expected
    assert devices.choose_dtype(CUDA, "float16") == torch.float16


@pytest.mark.parametrize("command", ["protect", "audit"])
def test_precision_option_sets_model_dtype(monkeypatch, tmp_path, make_image, command):
    def report_dtype(*_, dtype, **__):
        raise ModelError(f"loaded in {dtype}")

    monkeypatch.setattr("metacloak.protection.runner.load_model", report_dtype)
    monkeypatch.setattr("metacloak.evaluation.victim.load_model", report_dtype)
    inputs = [tmp_path / "clean"]
    if command == "audit":
        inputs.append(tmp_path / "protected")
    for offset, directory in enumerate(inputs):
        directory.mkdir()
        for seed in range(3):
            image = make_image(seed=seed).point(
                [min(value + offset, 255) for value in range(256)] * 3
            )
            image.save(directory / f"{seed}.png")
    options = ["-o", str(tmp_path / "out"), "--model", "mini", "--precision", "float16"]
    result = CliRunner().invoke(app, [command, *map(str, inputs), *options])
    assert "loaded in torch.float16" in result.stderr


def test_only_explicit_precision_changes_cache_key():
    automatic, explicit = (
        ProtectConfig.from_options({"precision": precision}).cloak.get_cache_key_fields()
        for precision in ("auto", "float32")
    )
    assert automatic[2:] == ["person", None, None]
    assert explicit == [*automatic, "float32"]
    with pytest.raises(InputError, match="`precision` must be"):
        ProtectConfig.from_options({"precision": "int8"})


@pytest.mark.parametrize(
    ("free_gib", "options", "expected"),
    [
        (40, {}, 1),
        (5, {}, 0),
        (5, {"has_unet": False}, 1),
        (10, {}, 1),
        (10, {"dtype": torch.float32}, 0),
    ],
)
def test_mps_micro_batch_follows_free_memory(monkeypatch, free_gib, options, expected):
    memory = psutil.virtual_memory()._replace(available=64 * 2**30)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: (free_gib + 3) * 2**30)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 3 * 2**30)
    assert devices.choose_micro_batch(MPS, 512, **options) == expected


@pytest.mark.parametrize(
    ("message", "error_type", "expected_sizes"),
    [
        ("MPS backend out of memory (MPS allocated: 7.23 GB)", ModelError, [2, 1, 1]),
        ("Invalid buffer size: 19.45 GB", ModelError, [2, 1, 1]),
        ("shape mismatch", RuntimeError, [2]),
    ],
)
def test_mps_out_of_memory_is_retried_then_reported(message, error_type, expected_sizes):
    batch_sizes = []

    def raise_error(rows):
        batch_sizes.append(len(rows))
        raise RuntimeError(message)

    runner = GradientRunner(CPU, torch.float32, 2, lambda: None)
    with pytest.raises(error_type), devices.translate_oom_errors("a smaller model"):
        runner.compute_input_gradient(raise_error, torch.ones(2))
    assert batch_sizes == expected_sizes
