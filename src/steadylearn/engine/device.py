"""Device selection, precision, CUDA streams, random seeds and host allocator settings."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import cache
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from steadylearn.errors import InputError

Precision = Literal["bf16", "fp32"]

_MAX_HOST_RESIDENT_BYTES = 2**29
# Parameter numbers from mallopt(3). 32 MiB is the largest mmap threshold that it accepts.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_TRIM_THRESHOLD_BYTES, _MMAP_THRESHOLD_BYTES = 256 * 2**20, 32 * 2**20


def select_default_device() -> str:
    """Return "cuda" if available, else "cpu". "mps" is untested, so it is never the default."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def resolve_device(name: str | torch.device) -> torch.device:
    """Validate a device name and return the device with an explicit index."""
    device_type, _, index_text = str(name).strip().lower().partition(":")
    if device_type == "auto" and not index_text:
        device_type = select_default_device()
    if device_type == "cpu":
        return torch.device("cpu")
    if device_type == "mps":
        if not torch.backends.mps.is_available():
            raise InputError("device='mps' is not available: PyTorch detects no Apple GPU.")
        return torch.device("mps", 0)
    if device_type != "cuda" or (index_text and not index_text.isdecimal()):
        raise InputError(f"Unknown device {str(name)!r}. Use 'auto', 'cpu', 'cuda', 'cuda:N' or 'mps'.")
    if int(index_text or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device={str(name)!r} is not available: PyTorch detects {torch.cuda.device_count()} CUDA "
            "devices. Set device='auto' to select an available device."
        )
    torch.cuda.init()
    return torch.device("cuda", int(index_text) if index_text else torch.cuda.current_device())


def describe_device(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def resolve_precision(requested_precision: Literal["auto"] | Precision, device: torch.device) -> Precision:
    """Resolve "auto" to bf16 only with hardware support, because emulated bf16 is slower than fp32."""
    if requested_precision != "auto":
        return requested_precision
    if device.type == "cuda":
        supports_bf16 = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        capabilities = torch.cpu.get_capabilities() if device.type == "cpu" else {}
        supports_bf16 = capabilities.get("avx512_bf16", False) or capabilities.get("amx_bf16", False)
    return "bf16" if supports_bf16 else "fp32"


def get_dtype(precision: Precision) -> torch.dtype:
    return torch.bfloat16 if precision == "bf16" else torch.float32


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    # Cached weight casts would be stale in the replays of a captured step.
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16", cache_enabled=False)


@contextmanager
def use_deterministic_convolutions() -> Iterator[None]:
    """Make cuDNN deterministic and disable TF32 inside the block."""
    cudnn: Any = torch.backends.cudnn
    previous_flags = cudnn.deterministic, cudnn.benchmark, cudnn.conv.fp32_precision
    cudnn.deterministic, cudnn.benchmark, cudnn.conv.fp32_precision = True, False, "ieee"
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark, cudnn.conv.fp32_precision = previous_flags


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` to `device` without waiting for queued CUDA work."""
    if device.type == "cuda" and tensor.is_cpu:
        return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)
    return tensor.to(device)


def can_keep_on_device(device: torch.device, byte_count: int) -> bool:
    """Return True if `byte_count` bytes fit in a quarter of the free GPU memory, or in 512 MiB of RAM."""
    if device.type == "cuda":
        return byte_count <= torch.cuda.mem_get_info(device)[0] // 4
    return byte_count <= _MAX_HOST_RESIDENT_BYTES


@cache
def configure_host_allocator() -> None:
    """Make glibc retain freed feature maps, so that each step does not page-fault on them again.

    The setting is process-wide, so it is skipped if the environment already configures the allocator.
    """
    is_configured = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_configured:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)


class DeviceStream:
    """A CUDA stream. On other devices, work runs synchronously in the caller's order."""

    def __init__(self, device: torch.device, high_priority: bool = False) -> None:
        self.device = device
        self._high_priority = high_priority
        self._stream = torch.cuda.Stream(device, priority=-high_priority) if device.type == "cuda" else None

    def __reduce__(self) -> tuple[object, ...]:
        return DeviceStream, (self.device, self._high_priority)

    @contextmanager
    def enqueue_async(self) -> Iterator[None]:
        """Run the block after the current stream's queued work. Later work does not wait for it."""
        if self._stream is None:
            yield
            return
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._stream):
            yield

    @contextmanager
    def enqueue_ordered(self) -> Iterator[None]:
        """Like `enqueue_async`, but the current stream's later work waits for the block."""
        try:
            with self.enqueue_async():
                yield
        finally:
            self.join()

    def join(self) -> None:
        """Make the current stream wait for this one, without blocking the host."""
        if self._stream is not None:
            torch.cuda.current_stream(self.device).wait_stream(self._stream)


class SeedPurpose(IntEnum):
    """Independent random sequences. The values determine stored learners' results and must not change."""

    BACKBONE = 0
    HEAD_ROW = 1
    SHUFFLE = 2
    QUOTAS = 3
    STEP = 4
    LAYERS = 5
    KITS = 6


def derive_seed(seed: int, purpose: SeedPurpose, counter: int = 0) -> int:
    """Return the seed for one draw. The saved random state is then a single counter, on any device."""
    seed_sequence = np.random.SeedSequence(seed, spawn_key=(int(purpose), counter))
    return int(seed_sequence.generate_state(1, np.uint64)[0])


@contextmanager
def seed_global_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the generators that initializers and dropout use, and restore their state on exit."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    elif device.type == "mps":
        generators.append(torch.mps._get_default_mps_generator())
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
