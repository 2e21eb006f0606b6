"""Training steps on fake CUDA tensors, which detect device mismatches without a GPU.

Fake tensors have no values and autograd needs a CUDA driver, so gradients are replaced by zeros. Whole runs
and the methods with value-dependent shapes (`gsa`, `onpro`) are tested only in test_gpu.py.
"""

import io
import pickle

import pytest
import torch
from helpers import make_images, make_small_learner
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves

from steadylearn.engine import DeviceStream
from steadylearn.methods import ER
from steadylearn.methods.registry import ADD_ONS, METHODS

CUDA = torch.device("cuda", 0)
LABELS = [0, 1, 2, 3]


def copy_to_fake_cuda(value):
    """Deep-copy `value`, replacing each tensor with a fake CUDA tensor. Generators and streams are shared."""
    replacements = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, item):
            if isinstance(item, torch.Generator | DeviceStream | type):
                replacements[id(item)] = item
            elif isinstance(item, torch.device):
                replacements[id(item)] = CUDA
            elif not isinstance(item, torch.Tensor):
                return None
            elif id(item) not in replacements:
                tensor = torch.empty_strided(item.shape, item.stride(), dtype=item.dtype, device=CUDA)
                is_parameter = isinstance(item, nn.Parameter)
                replacements[id(item)] = nn.Parameter(tensor, item.requires_grad) if is_parameter else tensor
            return id(item)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key):
            return replacements[key]

    Pickler(buffer := io.BytesIO()).dump(value)
    return Unpickler(io.BytesIO(buffer.getvalue())).load()


def assert_arguments_on_cuda(*args, **kwargs):
    assert {leaf.device for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)} == {CUDA}


def run_fake_step(method, monkeypatch):
    learner = make_small_learner(method, batch_size=4, replay_size=4, memory=4, passes=1, device="cpu")
    learner.remember(make_images(LABELS), LABELS)
    learner.trainer.memory.count_available(4)  # Caches the sample count on the host.
    batch = {"images": torch.from_numpy(make_images(LABELS)), "labels": torch.tensor(LABELS)}
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        trainer, batch = copy_to_fake_cuda((learner.trainer, batch))

        def set_zero_gradients(loss):
            assert loss.device == CUDA and loss.ndim == 0
            for module in trainer.models.get_trained_modules().values():
                for parameter in module.parameters():
                    parameter.grad = torch.zeros_like(parameter)

        monkeypatch.setattr(torch.Tensor, "backward", set_zero_gradients)
        monkeypatch.setattr(torch.autograd, "grad", lambda _, inputs, **__: [*map(torch.zeros_like, inputs)])
        for name in ("_fused_sgd_", "_fused_adam_", "_fused_adamw_"):  # These have no fake kernels.
            monkeypatch.setattr(torch, name, assert_arguments_on_cuda)
        trainer.train_step(batch, torch.Generator())
        return trainer


@pytest.mark.parametrize(
    "method",
    [*(name for name in METHODS if METHODS[name].capturable), *(f"er+{name}" for name in ADD_ONS)],
)
def test_step_uses_only_device_tensors(method, monkeypatch):
    trainer = run_fake_step(method, monkeypatch)
    assert trainer.network.head.weight.grad.device == trainer.discarded_step_count.device == CUDA


class HostTensorER(ER):
    def loss(self, network, plan):
        return super().loss(network, plan) + (network.head.bias * torch.ones(network.head.capacity)).sum()


def test_host_tensor_in_loss_is_detected(monkeypatch):
    with pytest.raises(RuntimeError, match="same device"):
        run_fake_step(HostTensorER(), monkeypatch)
