"""Selection of the device and the precision, and isolation of the random number generators."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from gzsl.config.runtime import RuntimeSettings
from gzsl.errors import GzslError
from gzsl.log import logger
from gzsl.runtime.operators import supports_int8
from gzsl.runtime.threads import get_thread_count

_MIN_BF16_CUDA_CAPABILITY = 8  # Ampere
# A value of ONEDNN_MAX_CPU_ISA permits bf16 instructions if it contains one of these.
_BF16_ISA_NAMES = ("BF16", "FP16", "AMX", "AVX10", "ALL", "DEFAULT")
_RNG_LOCK = threading.RLock()


@dataclass(frozen=True)
class Runtime:
    """The resolved `runtime` settings.

    Attributes:
        device: The device that networks run on.
        dtype: `torch.bfloat16` or `torch.float32`.
        workers: The number of threads that decode images.
        int8: Whether linear layers of frozen encoders are quantized. Other layers use `dtype`.
    """

    device: torch.device
    dtype: torch.dtype
    workers: int
    int8: bool = False

    @classmethod
    def from_settings(cls, settings: RuntimeSettings | None = None) -> Runtime:
        """Resolve `settings`. For 'auto' or None, select the fastest option that is available.

        Raise `GzslError` if the requested device or precision is unavailable.
        """
        device = _resolve_device(settings.device if settings else "auto")
        precision = settings.precision if settings else "auto"
        use_bf16 = _has_bf16(device) if precision in ("auto", "int8") else precision == "bf16"
        has_int8 = device.type == "cpu" and supports_int8()
        if precision == "int8" and not has_int8:
            raise GzslError(
                f"precision int8 needs an x86 CPU with AVX2, and is unavailable on this {device} "
                "device: set the precision to auto"
            )
        use_int8 = precision == "int8" or (precision == "auto" and has_int8 and not use_bf16)
        dtype = torch.bfloat16 if use_bf16 else torch.float32
        worker_count = (settings and settings.workers) or get_thread_count()
        return cls(device, dtype, worker_count, use_int8)

    @property
    def cpu_bf16(self) -> bool:
        """Whether this runtime uses bf16 on a CPU that implements it in hardware."""
        return self.device.type == "cpu" and self.dtype == torch.bfloat16 and _has_bf16(self.device)

    def get_numerics_key(self) -> list[object]:
        """Return the precision and the hardware properties that determine rounding."""
        if self.device.type == "cuda":
            return [self.dtype, torch.cuda.get_device_name(self.device)]
        capabilities = torch.cpu.get_capabilities()
        cpu_name = capabilities.get("cpu_name")
        cpu_flags = sorted(name for name, value in capabilities.items() if value is True)
        isa_limits = [torch.backends.cpu.get_cpu_capability(), os.environ.get("ONEDNN_MAX_CPU_ISA")]
        return [self.dtype, self.int8, self.device.type, cpu_name, *cpu_flags, *isa_limits]

    def autocast(self) -> torch.autocast:
        """Return a bf16 autocast context, which is disabled if `dtype` is fp32."""
        is_enabled = self.dtype == torch.bfloat16
        return torch.autocast(self.device.type, torch.bfloat16, enabled=is_enabled)


def _resolve_device(name: str) -> torch.device:
    """Return the device `name`. For 'auto', prefer CUDA, then MPS, then the CPU."""
    device_counts = {
        "cuda": torch.cuda.device_count(),
        "mps": int(torch.mps.is_available()),
        "cpu": 1,
    }
    preferred_type = next(device_type for device_type, count in device_counts.items() if count)
    device = torch.device(preferred_type if name == "auto" else name)
    if device == torch.device("cuda") and "LOCAL_RANK" in os.environ:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))  # one GPU per torchrun rank
    device_count = device_counts[device.type]
    if (device.index or 0) >= device_count:
        raise GzslError(
            f"this machine has no {device} ({device.type} device count: {device_count}): change "
            "runtime.device or --device, or lower runtime.processes"
        )
    if device.type != "cpu" and (error_message := _probe_device(device)):
        if name != "auto":
            raise GzslError(
                f"{error_message}. Install a compatible build of torch, or set the device to cpu"
            )
        logger.warning(f"{error_message}; using the CPU")
        return torch.device("cpu")
    return device


def _probe_device(device: torch.device) -> str | None:
    """Run a matrix product on `device`. Return an error message, or None on success.

    torch counts a GPU even if its driver is too old or the build has no kernels for it.
    """
    try:
        matrix = torch.ones(2, 2, device=device)
        (matrix @ matrix).sum().item()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        first_line = str(error).strip().partition("\n")[0]
        return f"this build of torch cannot use {device}: {first_line}"
    return None


def _has_bf16(device: torch.device) -> bool:
    """Return whether `device` has bf16 instructions enabled. Emulation is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= _MIN_BF16_CUDA_CAPABILITY
    max_isa = os.environ.get("ONEDNN_MAX_CPU_ISA", "BF16").upper()
    return (
        device.type == "cpu"
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
        and any(name in max_isa for name in _BF16_ISA_NAMES)
    )


@contextmanager
def fork_rng() -> Iterator[None]:
    """Restore the state of torch's random number generators on exit.

    The generators are shared by all threads, so the block holds a reentrant lock.
    """
    gpu_indices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with _RNG_LOCK, torch.random.fork_rng(devices=gpu_indices, device_type="cuda"):
        yield


@contextmanager
def fork_seeded_rng(seed: int) -> Iterator[None]:
    """Seed torch's random number generators with `seed`, and restore their state on exit."""
    with fork_rng():
        torch.manual_seed(seed)
        yield
