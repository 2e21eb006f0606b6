"""Contexts that change process-wide PyTorch settings, and that several threads can be in at once."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

import torch

from steadylearn.engine.device import seed_global_generators, use_deterministic_convolutions


class _SharedContext:
    """The first thread to enter applies `create_context()`, and the last one to exit reverts it."""

    def __init__(self, create_context: Callable[[], AbstractContextManager[None]]) -> None:
        self._create_context = create_context
        self._lock = threading.RLock()
        self._entry_count = 0
        self._stack = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._entry_count += 1
            if self._entry_count == 1:
                self._stack.enter_context(self._create_context())

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            if self._entry_count == 1:
                self._stack.close()
            self._entry_count -= 1


@contextmanager
def _set_float32_default() -> Iterator[None]:
    previous_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    yield
    torch.set_default_dtype(previous_dtype)


_FLOAT32_DEFAULT = _SharedContext(_set_float32_default)
_DETERMINISTIC_CONVOLUTIONS = _SharedContext(use_deterministic_convolutions)
_SEEDED_GENERATORS: dict[torch.device, _SharedContext] = {}


@contextmanager
def use_default_modes() -> Iterator[None]:
    """Override a caller's default dtype and inference mode, which the engine does not support."""
    with _FLOAT32_DEFAULT, torch.inference_mode(False):
        yield


@contextmanager
def allow_concurrent_inference(device: torch.device) -> Iterator[None]:
    """Restore the global generators and cuDNN settings even if threads exit their blocks in any order."""
    generators = _SharedContext(partial(seed_global_generators, 0, device))
    with use_default_modes(), _DETERMINISTIC_CONVOLUTIONS, _SEEDED_GENERATORS.setdefault(device, generators):
        yield
