"""A CPU test double for a CUDA graph: it replays the recorded operators without the Python code."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map


class FakeCudaGraph(TorchDispatchMode):
    def __init__(self, function, device, pool_graph):
        super().__init__()
        self.calls = []
        self.generator = torch.Generator()
        self.saved_storages = {}
        random_state = torch.get_rng_state()
        with self:
            self.output = function(self.generator)
        # A real capture does not execute the operators, so undo their effects.
        torch.set_rng_state(random_state)
        for storage, saved_storage in self.saved_storages.values():
            storage.copy_(saved_storage)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        # Save every argument, because BatchNorm's schema does not mark its statistics as mutated.
        for tensor in tree_leaves((args, kwargs)):
            if (
                isinstance(tensor, torch.Tensor)
                and (storage := tensor.untyped_storage()).data_ptr() not in self.saved_storages
            ):
                self.saved_storages[storage.data_ptr()] = storage, storage.clone()
        result = func(*args, **kwargs)
        if func is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("A captured step cannot read a value from the device.")
        if not _is_view_of_input(func, args, result):  # A view launches no kernel.
            self.calls.append((func, *tree_map(_pin_address, (args, kwargs, tree_leaves(result)))))
        return result

    @torch.no_grad()
    def replay(self, seed):
        self.generator.manual_seed(seed)
        with torch.autocast("cpu", enabled=False):
            for func, args, kwargs, captured_outputs in self.calls:
                result = func(*args, **kwargs)
                replayed_outputs = [result] if isinstance(result, torch.Tensor) else tree_leaves(result)
                for target, source in zip(captured_outputs, replayed_outputs, strict=True):
                    if isinstance(target, torch.Tensor) and target.data_ptr() != source.data_ptr():
                        target.copy_(source)


def _is_view_of_input(func, args, result):
    return (
        func.is_view
        and isinstance(result, torch.Tensor)
        and result.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr()
    )


def _pin_address(value):
    """Alias the storage, as a graph does, independently of later changes to the Python object."""
    return value.detach() if isinstance(value, torch.Tensor) else value
