"""Utilities for tensors, state dictionaries and modules."""

import inspect
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from steadylearn.errors import InputError

__all__ = ["grow_buffers", "make_frozen_copy", "pad_rows"]

State = dict[str, Tensor]


class Stateful(Protocol):
    def state_dict(self) -> State: ...
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None: ...


def pad_rows(tensor: Tensor, row_count: int) -> Tensor:
    """Append zero rows to a tensor.

    Args:
        tensor: A tensor with at most `row_count` rows.
        row_count: The row count of the result.

    Returns:
        A new tensor.

    Examples:
        >>> pad_rows(torch.ones(1), 3).tolist()
        [1.0, 0.0, 0.0]
    """
    return torch.cat([tensor, tensor.new_zeros(row_count - len(tensor), *tensor.shape[1:])])


def grow_buffers(module: nn.Module, row_count: int) -> None:
    """Append zero rows to each non-scalar buffer of a module. Submodules are not changed.

    Args:
        module: The module whose buffers have one row per class.
        row_count: The new row count.

    Examples:
        >>> module = nn.Module()
        >>> module.counts = nn.Buffer(torch.ones(1))
        >>> grow_buffers(module, 2)
        >>> module.counts.tolist()
        [1.0, 0.0]
    """
    for name, buffer in list(module.named_buffers(recurse=False)):
        if buffer.ndim:
            setattr(module, name, pad_rows(buffer, row_count))


def get_named_tensors(module: nn.Module) -> State:
    """Return parameters and buffers by name. A tied tensor appears once."""
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def prefix_state(prefix: str, state: Mapping[str, Tensor]) -> State:
    return {f"{prefix}/{name}": tensor for name, tensor in state.items()}


def extract_state(prefix: str, state: Mapping[str, Tensor]) -> State:
    """Return the entries under `prefix`; the inverse of `prefix_state`."""
    key_prefix = f"{prefix}/"
    return {
        name.removeprefix(key_prefix): tensor for name, tensor in state.items() if name.startswith(key_prefix)
    }


@torch.no_grad()
def copy_state(target: Mapping[str, Tensor], source: Mapping[str, Tensor]) -> None:
    """Copy `source` into `target` in place. Raise `ValueError` first if names or shapes differ."""
    for name in sorted(target.keys() | source.keys()):
        expected_shape, actual_shape = (
            list(state[name].shape) if name in state else None for state in (target, source)
        )
        if expected_shape != actual_shape:
            raise ValueError(
                f"expected shape {expected_shape} for the stored tensor {name!r}, got {actual_shape}"
            )
    copy_tensors(list(target.values()), [source[name] for name in target])


def copy_tensors(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy in place, grouped by dtype, so that a GPU needs one kernel per group."""
    for dtype in dict.fromkeys(target.dtype for target in targets):
        tensor_pairs = [pair for pair in zip(targets, sources, strict=True) if pair[0].dtype == dtype]
        torch._foreach_copy_([target for target, _ in tensor_pairs], [source for _, source in tensor_pairs])


def copy_weights(target: nn.Module, source: nn.Module) -> None:
    copy_state(get_named_tensors(target), get_named_tensors(source))


def unwrap_module(model: nn.Module) -> nn.Module:
    """Return the module inside `torch.compile`, `DataParallel` and `DistributedDataParallel` wrappers."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap_module(model.module)
    original_module = dict(model.named_children()).get("_orig_mod")
    return model if original_module is None else unwrap_module(original_module)


def make_frozen_copy[Module: nn.Module](model: Module) -> Module:
    """Copy a module and disable the gradients of the copy.

    Args:
        model: The module to copy. It is not modified.

    Returns:
        An independent copy, in the same training mode.

    Raises:
        InputError: If a `forward` attribute is a closure over the original module.

    Examples:
        >>> make_frozen_copy(nn.Linear(2, 2)).weight.requires_grad
        False
    """
    return copy_module(model).requires_grad_(False)


def copy_module[Module: nn.Module](model: Module) -> Module:
    """Deep-copy a module, including tensors and compiled methods that `deepcopy` cannot handle."""
    memo: dict[int, Any] = {}
    for layer in model.modules():
        for value in (*vars(layer).values(), *layer.buffers(recurse=False)):
            if isinstance(value, nn.UninitializedBuffer):
                memo[id(value)] = nn.UninitializedBuffer()
            elif isinstance(value, Tensor) and not value.is_leaf:
                # `weight_norm` and pruning store non-leaf tensors as attributes.
                memo[id(value)] = value.detach().clone()
    copied_model = deepcopy(model, memo)

    for (name, layer), copied_layer in zip(model.named_modules(), copied_model.modules(), strict=True):
        forward = vars(layer).get("forward")
        if inspect.isfunction(forward) and vars(copied_layer).get("forward") is forward:
            bound_method = inspect.unwrap(layer.forward, stop=inspect.ismethod)
            is_compiled = hasattr(forward, "_torchdynamo_orig_callable")
            if not is_compiled or getattr(bound_method, "__self__", None) is not layer:
                raise InputError(
                    f"The `forward` of {name or 'the model'} was replaced by a function, so a copy "
                    "would still use the original's weights. Define it in a subclass."
                )
            copied_layer.forward = deepcopy(bound_method, memo)
    return copied_model


def is_frozen(model: nn.Module) -> bool:
    """Return True if `model` has parameters and none of them requires a gradient."""
    parameters = list(model.parameters())
    return bool(parameters) and not any(parameter.requires_grad for parameter in parameters)
