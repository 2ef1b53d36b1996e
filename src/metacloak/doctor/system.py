"""Describe the device and the host, and explain why no GPU is used."""

import platform
import shutil
from pathlib import Path

import torch

from metacloak.diffusion.devices import (
    choose_device,
    choose_dtype,
    get_device_memory,
    get_device_name,
)
from metacloak.doctor.results import SystemInfo
from metacloak.errors import DeviceError
from metacloak.hub import get_hub_cache_directory


def inspect_system(device_name: str) -> tuple[SystemInfo, list[str]]:
    """Return the description of the device `device_name`, and any advice on the device.

    For `auto`, a GPU that cannot be used gives the description of the CPU.
    """
    try:
        device = choose_device(device_name)
    except DeviceError as error:
        if device_name != "auto":
            raise
        return _describe_device(torch.device("cpu")), [f"{error} This report is for the CPU."]
    lacks_gpu = device.type == "cpu" and device_name == "auto"
    return _describe_device(device), [_explain_missing_gpu()] if lacks_gpu else []


def _describe_device(device: torch.device) -> SystemInfo:
    cache_directory = get_hub_cache_directory()
    existing_directory = next(filter(Path.exists, (cache_directory, *cache_directory.parents)))
    free_bytes, total_bytes = get_device_memory(device)
    host_free_bytes, host_total_bytes = get_device_memory(torch.device("cpu"))
    return SystemInfo(
        device=str(device),
        name=get_device_name(device),
        precision=str(choose_dtype(device)).removeprefix("torch."),
        torch=str(torch.__version__),
        free_bytes=free_bytes,
        total_bytes=total_bytes,
        host_free_bytes=host_free_bytes,
        host_total_bytes=host_total_bytes,
        hub_cache=str(cache_directory),
        disk_free_bytes=shutil.disk_usage(existing_directory).free,
    )


def _explain_missing_gpu() -> str:
    if platform.system() == "Darwin" and platform.machine() == "x86_64":
        return (
            "This Python is built for Intel Macs, for which PyTorch publishes no current wheel. On "
            "Apple silicon, install an arm64 Python to use the GPU. On an Intel Mac, use the "
            "presets laptop and instant, or Google Colab."
        )
    if platform.system() == "Windows" and torch.version.cuda is None:
        return (
            f"torch {torch.__version__} has no CUDA support: PyPI's build for Windows is CPU-only. "
            "With an NVIDIA GPU, run `pip uninstall torch`, then install a CUDA build as "
            "pytorch.org/get-started/locally describes. Without one, use the presets laptop and "
            "instant."
        )
    if shutil.which("nvidia-smi"):
        return (
            f"NVIDIA's driver is installed, but torch {torch.__version__} sees no GPU. Check that "
            "`nvidia-smi` lists one and that CUDA_VISIBLE_DEVICES does not hide it, and install "
            "a CUDA build of torch, as pytorch.org/get-started/locally describes."
        )
    return (
        "PyTorch sees no GPU. Everything runs on the CPU too, far more slowly. The presets laptop "
        "and instant are made for that."
    )
