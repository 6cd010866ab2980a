"""Where and in what precision the network runs, and what its failures there mean."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from segpilot.config import Config
from segpilot.errors import ConfigError, SegpilotError

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str

    @classmethod
    def choose(cls, config: Config) -> "Runtime":
        device = _device(config.device)
        _keep_freed_memory()
        if device.type == "cuda":
            torch.cuda.set_device(device)
            torch.set_float32_matmul_precision("high")  # TF32
            torch.backends.cudnn.benchmark = True  # every patch has the same shape
        return cls(device, _fastest_precision(device) if config.precision == "auto" else config.precision)

    def autocast(self) -> torch.autocast:
        mixed = self.precision != "fp32"
        return torch.autocast(self.device.type, _DTYPES[self.precision] if mixed else None, enabled=mixed)

    def __str__(self) -> str:
        if self.device.type == "cuda":
            return f"{self.device} ({torch.cuda.get_device_name(self.device)}), {self.precision}"
        return f"{self.device} ({torch.get_num_threads()} threads), {self.precision}"

    def free_memory(self) -> str:
        if self.device.type == "cuda":
            free, total = torch.cuda.mem_get_info(self.device)
            return f"{free / 1e9:.1f} of {total / 1e9:.1f} GB"
        try:
            return f"{os.sysconf('SC_AVPHYS_PAGES') * os.sysconf('SC_PAGE_SIZE') / 1e9:.1f} GB"
        except (AttributeError, ValueError):  # only Linux tells
            return "an unknown amount"

    @contextmanager
    def explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            first_line = str(error).partition("\n")[0][:200]
            if is_out_of_memory(error):
                raise SegpilotError(
                    f"Out of memory on {self.device}, with {self.free_memory()} free ({first_line}).\n"
                    "In training, lower train.batch_size (and raise train.accumulate to make up for it) or "
                    "patch_size. In validation and prediction, lower inference.batch_size, or choose a "
                    "coarser preprocess.spacing."
                ) from error
            if any(sign in str(error) for sign in ("device-side assert", "illegal memory access", "CUDNN_STATUS")):
                raise SegpilotError(
                    f"{first_line}\nCUDA reports a failure later than it happens. The labels on disk have passed "
                    "the preflight, so suspect a transform, loss or network of your own, or the driver. Run "
                    "`train --debug`, which stops at the call that fails, and see docs/troubleshooting.md."
                ) from error
            raise


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)


def _device(wanted: str) -> torch.device:
    gpus, local_rank = (torch.cuda.device_count() if torch.cuda.is_available() else 0, os.environ.get("LOCAL_RANK"))
    if wanted == "auto":
        wanted = "cuda" if gpus else "mps" if torch.backends.mps.is_available() and not local_rank else "cpu"
    if wanted == "cuda" and gpus:
        wanted = f"cuda:{local_rank or max(range(gpus), key=lambda index: torch.cuda.mem_get_info(index)[0])}"
    device = torch.device(wanted)
    if device.type == "cuda" and (device.index or 0) >= gpus:
        raise ConfigError(
            f"device: {wanted} is asked for, but torch {torch.__version__} sees {gpus} GPUs. Check "
            "CUDA_VISIBLE_DEVICES and that torch is a CUDA build, or set device: auto."
        )
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise ConfigError("device: mps is not available here. Set device: auto.")
    return device


def _keep_freed_memory() -> None:
    """glibc hands each step's tensors back to the kernel, and faulting them in again slows a step on the CPU."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**29)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)  # whole volumes still go back


def _fastest_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    # torch has no public way to ask. Without these instructions, bf16 is emulated and slower than fp32.
    native = device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
    return "bf16" if native else "fp32"
