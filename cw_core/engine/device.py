"""Device selection, and exclusive access to a GPU."""

import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache

import torch

from cw_core.engine.preemption import NonPreemptibleLock
from cw_core.errors import InputError

gpu_lock = NonPreemptibleLock()


def select_device() -> torch.device:
    """Return the device that `CW_DEVICE` names; otherwise CUDA if it works, else the CPU."""
    name = os.environ.get("CW_DEVICE")
    if not name:
        if not torch.cuda.is_available():
            return torch.device("cpu")
        if error := _find_cuda_error(0):
            warnings.warn(f"{error} Attacks run on the CPU.", stacklevel=1)
        return torch.device("cpu" if error else "cuda:0")
    if name == "cpu" or (name == "mps" and torch.backends.mps.is_available()):
        return torch.device(name)
    device_type, _, index = name.partition(":")
    if name != "mps" and (device_type != "cuda" or not (index or "0").isdecimal()):
        raise InputError(f"CW_DEVICE is {name!r}; use cpu, cuda, cuda:N or mps.")
    if name == "mps" or int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"CW_DEVICE is {name!r}, but PyTorch finds no such GPU.")
    if error := _find_cuda_error(int(index or 0)):
        raise InputError(f"CW_DEVICE is {name!r}. {error}")
    return torch.device("cuda", int(index or 0))


@cache
def _find_cuda_error(device_index: int) -> str | None:
    """Run a convolution, since PyTorch reports a GPU as available even with no kernels for it."""
    try:
        image = torch.ones(1, 1, 3, 3, device=f"cuda:{device_index}")
        torch.conv2d(image, image).item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        return f"PyTorch {torch.__version__} cannot use the GPU ({cause}); another build may."
    return None


def describe_device(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` multiplies bfloat16 in hardware; emulation is slow."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@contextmanager
def lock_device(device: torch.device) -> Iterator[None]:
    """Give the calling thread exclusive use of `device`, if it is a GPU."""
    if device.type == "cuda":
        with gpu_lock, torch.cuda.device(device), use_exact_kernels():
            yield
    else:
        with nullcontext() if device.type == "cpu" else gpu_lock:
            yield


@contextmanager
def use_exact_kernels() -> Iterator[None]:
    """Select deterministic CUDA kernels in IEEE float32, not TF32.

    Precision settings inherit from each other, and their getters return the inherited value. Only
    explicit values are written back, so that the others keep inheriting.
    """
    cudnn = torch.backends.cudnn
    with ExitStack() as stack:

        def override_setting(owner: object, name: str, value: object, original: object) -> None:
            stack.callback(setattr, owner, name, original)
            setattr(owner, name, value)

        try:  # this keeps the legacy `allow_tf32` consistent, for a model that calls `flags` itself
            stack.enter_context(
                cudnn.flags(
                    cudnn.enabled, deterministic=True, allow_tf32=False, fp32_precision="ieee"
                )
            )
        except RuntimeError:  # it reads `allow_tf32`, which raises after some `fp32_precision`
            precision = cudnn.fp32_precision
            is_inherited = precision == torch.backends.fp32_precision  # type: ignore[attr-defined]
            override_setting(cudnn, "fp32_precision", "ieee", "none" if is_inherited else precision)
            override_setting(cudnn, "deterministic", True, cudnn.deterministic)
            override_setting(cudnn, "benchmark", False, cudnn.benchmark)
        for kernel in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn):  # type: ignore[attr-defined]
            if kernel.fp32_precision != "ieee":
                override_setting(kernel, "fp32_precision", "ieee", kernel.fp32_precision)
        yield
