"""Choose the device, the data type, the memory layout and the micro-batch size."""

import platform
import re
import warnings
from collections.abc import Generator
from contextlib import contextmanager, suppress

import psutil
import torch

from metacloak.errors import DeviceError, InputError, OutOfMemoryError

_ACTIVATION_BYTES = 3.5 * 2**30
"""An upper bound on the activations of one 512 px image gradient in half precision."""
_UNFUSED_ACTIVATION_BYTES = 7.5 * 2**30
"""The same through a UNet on MPS, which stores the attention matrices for its backward pass."""
_BROKEN_FLOAT16_PATTERN = re.compile(
    r"\b(GTX 16\d0|T(400|5[05]0|600|1[02]00|2000)|MX[45]50|CMP 30HX)\b"
)
"""Turing GPUs without tensor cores, on which Stable Diffusion gives NaN in float16."""
_OOM_PATTERN = re.compile("MPS backend out of memory|Invalid buffer size|error: out of memory")


def choose_device(name: str) -> torch.device:
    """Return the device `auto`, `cpu`, `mps`, `cuda` or `cuda:N`. There is no fallback.

    Raise `InputError` if it is absent, and `DeviceError` if it is listed but unusable.
    """
    available_names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if torch.backends.mps.is_available():
        available_names.append("mps")
    available_names.append("cpu")
    resolved_name = {"auto": available_names[0], "cuda": "cuda:0"}.get(name, name)
    if resolved_name not in available_names:
        raise InputError(
            f"PyTorch has no device {name!r} on this machine.",
            hint=f"Choose from: {', '.join(available_names)}.",
        )
    device = torch.device(resolved_name)
    if device.type == "cuda":  # `device_count` queries NVML, and does not initialize CUDA
        _check_cuda_device(device)
    return device


def choose_dtype(device: torch.device, precision: str = "auto") -> torch.dtype:
    """Return the data type named `precision`; for `auto`, half precision where it works well."""
    if precision != "auto":
        dtype: torch.dtype = getattr(torch, precision)
        return dtype
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        if major == 7 and not _BROKEN_FLOAT16_PATTERN.search(torch.cuda.get_device_name(device)):
            return torch.float16
        return torch.bfloat16 if major >= 8 else torch.float32
    if device.type == "mps":
        return torch.float16
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32


def choose_layout(device: torch.device) -> torch.memory_format:
    """Return channels-last, except on CUDA.

    CUDA's group norm has channels-last kernels in torch 2.16, but copies such tensors in 2.9. The
    contiguous layout needs no copy in either.
    """
    return torch.contiguous_format if device.type == "cuda" else torch.channels_last


def set_weight_layout(network: torch.nn.Module, device: torch.device) -> None:
    """Give the 2D convolution weights of `network` the layout of `choose_layout` for `device`."""
    for weight in network.parameters():
        if weight.ndim == 4:  # `Module.to` would raise on the 3D convolutions of a video VAE
            weight.data = weight.data.to(memory_format=choose_layout(device))


def choose_micro_batch(
    device: torch.device,
    resolution: int,
    reserved_bytes: int = 0,
    *,
    dtype: torch.dtype = torch.float16,
    has_unet: bool = True,
) -> int:
    """Return the images in one pass: what fits, up to the pixels of eight 512 px images
    on CUDA and of one elsewhere.

    0 means that one image needs gradient checkpointing. That must be known beforehand, since a
    full GPU on Windows or macOS uses main memory or swap before it raises an error.

    Args:
        device: The device whose free memory is read.
        resolution: The side length of an image, in pixels.
        reserved_bytes: Memory that the run will allocate later.
        dtype: The data type of the activations.
        has_unet: False if a pass uses only an autoencoder.
    """
    images_per_512 = (512 / resolution) ** 2
    limit = max(images_per_512, 1) * (8 if device.type == "cuda" else 1)
    if device.type == "cpu":
        return int(limit)
    is_unfused = device.type == "mps" and has_unet
    activation_bytes = _UNFUSED_ACTIVATION_BYTES if is_unfused else _ACTIVATION_BYTES
    activation_bytes *= dtype.itemsize / 2
    free_bytes = get_device_memory(device)[0] - reserved_bytes
    return int(min(max(images_per_512 * free_bytes / activation_bytes, 0), limit))


def get_device_memory(device: torch.device) -> tuple[int, int]:
    """Return free and total bytes. An Apple GPU shares main memory, and may use only part of it."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)
    host_memory = psutil.virtual_memory()
    if device.type != "mps":
        return host_memory.available, host_memory.total
    total_bytes = torch.mps.recommended_max_memory()
    return min(
        host_memory.available, total_bytes - torch.mps.current_allocated_memory()
    ), total_bytes


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether a GPU allocation failed. MPS and the CUDA runtime raise `RuntimeError`."""
    if isinstance(error, torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_OOM_PATTERN.search(str(error)))


def release_cached_memory(device: torch.device) -> None:
    """Return the allocator's unused blocks to `device`."""
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


@contextmanager
def translate_oom_errors(alternative: str) -> Generator[None]:
    """Turn a failed GPU allocation into an `OutOfMemoryError` that recommends `alternative`."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemoryError(
            "The GPU ran out of memory.",
            hint=f"Close other programs that use it, use {alternative}, or use `device='cpu'`.",
        ) from error


def get_free_host_memory() -> int:
    """Return the free bytes of main memory and swap."""
    return int(psutil.virtual_memory().available + psutil.swap_memory().free)


def get_device_name(device: torch.device) -> str:
    """Return a description of `device` for display."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return "Apple GPU"
    return f"{psutil.cpu_count()} {platform.machine()} cores"


def _check_cuda_device(device: torch.device) -> None:
    try:
        with warnings.catch_warnings(action="ignore"):
            _run_test_kernel(device)
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        cause, hint = _explain_cuda_failure(device, error)
        raise DeviceError(
            f"PyTorch {torch.__version__} lists the GPU {device} but cannot use it: {cause}.",
            hint=f"{hint} Or use `device='cpu'`, which is far slower.",
        ) from error


def _run_test_kernel(device: torch.device) -> None:
    torch.ones(1, device=device).add(1).item()


def _explain_cuda_failure(device: torch.device, error: Exception) -> tuple[str, str]:
    """Return the cause of `error`, and a hint. CUDA's errors differ only in their text."""
    cause = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
    other_build = "a build of torch from pytorch.org/get-started/locally"
    if is_out_of_memory(error):
        return "its memory is full", "Close other programs that use it."
    if "no kernel image" in cause:
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            major, minor = torch.cuda.get_device_capability(device)
            cause = (
                f"the architecture of the {torch.cuda.get_device_name(device)} is sm_{major}{minor}"
                f", and this build supports {', '.join(torch.cuda.get_arch_list())}"
            )
        return cause, f"Install {other_build} that supports this GPU."
    if "driver" in cause.lower():
        return cause, (
            f"Update the NVIDIA driver to one for CUDA {torch.version.cuda}, or install "
            f"{other_build} for the CUDA version that nvidia-smi shows."
        )
    return cause, f"Check the GPU's driver, or install {other_build} that supports this GPU."
