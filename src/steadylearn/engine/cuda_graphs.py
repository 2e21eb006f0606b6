"""CUDA graph capture of functions that recur with the same shapes, and validation of custom code."""

import gc
import logging
import pickle
import random
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from steadylearn.engine.device import DeviceStream, use_deterministic_convolutions

_WARMUP_CALLS, _VALIDATED_WARMUP_CALLS = 2, 3
_MAX_GRAPH_COUNT = 64
_MAX_TRACKED_KEY_COUNT = 1024
_INDEXING_OPERATORS = (torch.ops.aten.index, torch.ops.aten.index_put, torch.ops.aten.index_put_)
# These host transfers do not go through the dispatcher.
_TRANSFER_FUNCTION_NAMES = ("tolist", "numpy", "__array__", "cpu", "tensor")

_logger = logging.getLogger("steadylearn")


class CudaGraph:
    """Captures `function` on the current stream without running it.

    It shares the memory pool of `pool_graph`, if given. It has separate generators, because graphs that
    share a generator cannot run concurrently.
    """

    def __init__(
        self,
        function: Callable[[torch.Generator], Tensor | None],
        device: torch.device,
        pool_graph: "CudaGraph | None",
    ) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._pool: torch.cuda._POOL_HANDLE = (
            pool_graph._pool if pool_graph else torch.cuda.graph_pool_handle()
        )
        self._default_generator = torch.cuda.default_generators[device.index]
        self._argument_generator, self._global_generator = torch.Generator(device), torch.Generator(device)
        if torch.__version__ < "2.14":  # Later versions register a generator on first use.
            self._graph.register_generator_state(self._argument_generator)
        with (
            _disable_garbage_collection(),
            _replace_generator_state(self._default_generator, self._global_generator),
        ):
            # `torch.cuda.graph` would synchronize the device and empty the allocator's cache.
            self._graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                self.output = function(self._argument_generator)
            finally:
                self._end_capture(device)

    def replay(self, seed: int) -> None:
        """Replay with the random numbers of an eager call, for `seed` and the default generator's seed."""
        self._argument_generator.manual_seed(seed)
        self._global_generator.manual_seed(self._default_generator.initial_seed())
        self._graph.replay()

    def _end_capture(self, device: torch.device) -> None:
        try:
            self._graph.capture_end()
        except RuntimeError:
            # After a failed capture, PyTorch's allocator would keep routing allocations to the pool.
            torch._C._cuda_endAllocateToPool(device.index, self._pool)
            raise


GRAPH_TYPES = {"cuda": CudaGraph}


class GraphCache:
    """Runs functions eagerly at first, then captures and replays them, keyed by name and input shapes.

    A graph is replayed on the stream that captured it, because cuBLAS workspaces are per stream.
    `custom_modules` hold user code, which must pass `CaptureValidator` before capture.
    """

    def __init__(
        self, stream: DeviceStream, *, capture: bool, custom_modules: Sequence[nn.Module] = ()
    ) -> None:
        self.stream = stream
        self.is_enabled = capture and stream.device.type in GRAPH_TYPES
        self.capture_count = self.replay_count = 0
        self._custom_modules = custom_modules
        self._graphs: dict[Hashable, tuple[CudaGraph, list[Tensor]]] = {}
        self._call_counts: Counter[Hashable] = Counter()
        self._validators: dict[Hashable, CaptureValidator] = {}

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_graphs": {}, "_call_counts": Counter(), "_validators": {}}

    def clear(self) -> None:
        """Discard all graphs. Required after replacing a tensor that a captured function uses."""
        self.stream.join()
        self._call_counts.clear()
        self._validators.clear()
        if self._graphs:
            self._graphs.clear()
            torch.cuda.empty_cache()  # A graph's private pool is not reusable until it is released.

    def run[Result: (Tensor, None)](
        self, name: Hashable | None, function: Callable[..., Result], *inputs: Tensor, seed: int = 0
    ) -> Result:
        """Return `function(generator, *inputs)`. Each `name` identifies one function; None runs eagerly."""
        key = name, *(tensor.shape for tensor in inputs)
        with self.stream.enqueue_ordered():
            if self.is_enabled and name is not None and key not in self._graphs:
                self._capture_after_warmup(key, function, inputs)
            if key in self._graphs:
                return cast(Result, self._replay(key, inputs, seed))
            bound_function = partial(function, torch.Generator(self.stream.device).manual_seed(seed), *inputs)
            with use_deterministic_convolutions():
                # The first call is not validated, because it may initialize caches.
                if not (self.is_enabled and self._custom_modules and self._call_counts[key] > 1):
                    return bound_function()
                validator = self._validators.setdefault(
                    key, CaptureValidator(self._custom_modules, self.stream.device)
                )
                result = validator.trace_step(bound_function)
            if validator.failure_reason:
                self._disable_capture(validator.failure_reason)
            return result

    def _capture_after_warmup(
        self, key: Hashable, function: Callable[..., Tensor | None], inputs: Sequence[Tensor]
    ) -> None:
        if len(self._call_counts) >= _MAX_TRACKED_KEY_COUNT:
            self._call_counts.clear()
            self._validators.clear()
        self._call_counts[key] += 1
        if self._call_counts[key] <= (_VALIDATED_WARMUP_CALLS if self._custom_modules else _WARMUP_CALLS):
            return
        if len(self._graphs) >= _MAX_GRAPH_COUNT:
            self.clear()  # Evicting a single graph could free a workspace that other graphs use.
        static_inputs = [tensor.clone() for tensor in inputs]
        pool_graph = next((graph for graph, _ in self._graphs.values()), None)
        device = self.stream.device
        try:
            with use_deterministic_convolutions():
                graph = GRAPH_TYPES[device.type](
                    lambda generator: function(generator, *static_inputs), device, pool_graph
                )
        except RuntimeError as error:
            self._disable_capture(str(error.__context__ or error))
            return
        self._call_counts.pop(key, None)
        self._validators.pop(key, None)
        self._graphs[key] = graph, static_inputs
        self.capture_count += 1

    def _replay(self, key: Hashable, inputs: Sequence[Tensor], seed: int) -> Tensor | None:
        graph, static_inputs = self._graphs[key]
        for static_input, tensor in zip(static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        graph.replay(seed)
        self.replay_count += 1
        # The graphs share a memory pool, so any later replay may overwrite this output.
        return None if graph.output is None else graph.output.clone()

    def _disable_capture(self, reason: str) -> None:
        _logger.info("Running without CUDA graphs: %s", reason)
        self.is_enabled = False
        self.clear()


class CaptureValidator:
    """Traces successive steps and records the first reason why a replay, which runs no Python, may differ."""

    def __init__(self, modules: Sequence[nn.Module], device: torch.device) -> None:
        self.failure_reason: str | None = None
        self._modules = modules
        self._device = device
        self._previous_operations: list[str] | None = None

    def trace_step[Result](self, step: Callable[[], Result]) -> Result:
        state_before = self._get_host_state()
        trace = _StepTrace()
        with _FunctionTracer(trace), _OperatorTracer(trace, self._device):
            result = step()
        state_after = self._get_host_state()
        operation_pairs = zip_longest(self._previous_operations or trace.operations, trace.operations)
        failure_reasons = [
            *(f"a step moves data to or from the host in {name}" for name in trace.transfers),
            *(
                f"one step ran {previous_operation} where the next ran {operation}"
                for previous_operation, operation in operation_pairs
                if previous_operation != operation
            ),
            *(
                f"a step changes {name} in Python, but may only change tensors in place"
                for name in state_before | state_after
                if state_before.get(name) != state_after.get(name)
            ),
        ]
        self.failure_reason = self.failure_reason or next(iter(failure_reasons), None)
        self._previous_operations = trace.operations
        return result

    def _get_host_state(self) -> dict[str, object]:
        generator_states: list[object] = [random.getstate(), np.random.get_state()]
        if self._device.type != "cpu":
            generator_states.append(torch.get_rng_state().numpy().tobytes())
        state: dict[str, object] = {"the global random state": pickle.dumps(generator_states)}
        for index, module in enumerate(self._modules):
            for path, layer in module.named_modules(prefix=f"{type(module).__name__}[{index}]"):
                values = vars(layer) | dict(layer.named_buffers(recurse=False))
                state |= {f"{path}.{name}": _compute_fingerprint(value) for name, value in values.items()}
        return state


@dataclass
class _StepTrace:
    operations: list[str] = field(default_factory=list)
    """Each operator call, with tensor shapes, dtypes and Python arguments."""
    transfers: list[str] = field(default_factory=list)
    """The calls that synchronize with the device or copy to it."""


class _OperatorTracer(TorchDispatchMode):
    def __init__(self, trace: _StepTrace, device: torch.device) -> None:
        TorchDispatchMode.__init__(self)
        self._trace = trace
        self._device = device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = ", ".join(map(_describe_argument, tree_leaves((args, kwargs))))
        self._trace.operations.append(f"{func}({arguments})")
        if func.overloadpacket in _INDEXING_OPERATORS:
            is_synchronizing = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            is_synchronizing = not tags.isdisjoint(func.tags)
        result = func(*args, **(kwargs or {}))
        # Only the first output is checked: later ones may be host metadata, such as attention's seeds.
        checked_values = tree_leaves(args) + tree_leaves(result)[:1]
        if is_synchronizing or any(map(self._is_on_other_device, checked_values)):
            self._trace.transfers.append(str(func))
        return result

    def _is_on_other_device(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.numel() > 0 and value.device.type != self._device.type


class _FunctionTracer(TorchFunctionMode):
    def __init__(self, trace: _StepTrace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _TRANSFER_FUNCTION_NAMES:
            self._trace.transfers.append(func.__name__)
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class _TensorAddress:
    address: int
    tensor: Tensor = field(compare=False)
    """Keeps the storage alive, so that no new tensor reuses the address."""


def _compute_fingerprint(value: object) -> object:
    if isinstance(value, Tensor):
        address = value.data_ptr() if value.layout == torch.strided else id(value)
        return _TensorAddress(address, value.detach())
    if isinstance(value, random.Random | np.random.Generator | np.random.RandomState | np.ndarray):
        return pickle.dumps(value)
    if isinstance(value, int | float | str | np.generic):
        return repr(value)
    if isinstance(value, dict | list | tuple):
        return [_compute_fingerprint(item) for item in (value.values() if isinstance(value, dict) else value)]
    return id(value), len(value) if isinstance(value, Sized) else None


def _describe_argument(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype}{list(value.shape)}"
    return "generator" if isinstance(value, torch.Generator) else repr(value)


@contextmanager
def _replace_generator_state(generator: torch.Generator, replacement: torch.Generator) -> Iterator[None]:
    state = generator.graphsafe_get_state()
    generator.graphsafe_set_state(replacement)
    try:
        yield
    finally:
        generator.graphsafe_set_state(state)


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Disable the garbage collector: freeing another graph during a capture invalidates the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
