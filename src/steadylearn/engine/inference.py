"""Inference on a snapshot of a network, with BatchNorm folded into the convolutions."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from steadylearn.engine import winograd
from steadylearn.engine.cuda_graphs import GraphCache
from steadylearn.engine.device import (
    DeviceStream,
    Precision,
    autocast,
    copy_to_device,
    get_dtype,
    seed_global_generators,
)
from steadylearn.engine.process_state import allow_concurrent_inference
from steadylearn.errors import InputError
from steadylearn.networks import Activation, Classifier, ConvNorm, PoolingStage, add_and_activate, to_pixels
from steadylearn.tensors import State, copy_module, copy_state, copy_tensors, get_named_tensors

# Input pixels per chunk in bf16; fp32 uses half. On a CPU, a chunk's feature maps then fit in the cache.
_CHUNK_PIXEL_COUNTS = {"cpu": 128 * 32 * 32, "cuda": 1024 * 32 * 32, "mps": 512 * 32 * 32}
# GPU chunks are padded to one of this many sizes, because each size needs its own cuDNN plans and graph.
_CHUNK_SIZE_COUNT = 4
# Tensor cores require channel counts that are multiples of this.
_CUDA_CHANNEL_ALIGNMENT = 8


@dataclass(frozen=True)
class Preprocessed:
    """Standardized images on a learner's device, for repeated prediction."""

    inputs: Tensor

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, indices: slice | Tensor) -> "Preprocessed":
        return Preprocessed(self.inputs[indices])


class Snapshot:
    """An inference copy of `source`. If `is_stale` is set, the next call refreshes its weights in place."""

    def __init__(
        self,
        source: Classifier,
        precision: Precision,
        graphs: GraphCache | None = None,
        update_source: Callable[[], None] | None = None,
    ) -> None:
        self.is_stale = True
        self.source = source
        self._update_source = update_source
        self._precision = precision
        self._device = source.mean.device
        self._graphs = graphs or GraphCache(DeviceStream(self._device), capture=False)
        self._network = copy_module(source).eval()
        dtype = get_dtype(precision)
        self._folded_layers = _FoldedLayers(self._network, source, dtype)
        # A folded first convolution casts its inputs anyway.
        self._input_dtype = dtype if self._folded_layers else torch.float32
        pixel_count = math.prod(source.image_shape[:2]) * (1 if precision == "bf16" else 2)
        self._chunk_size = max(8, _CHUNK_PIXEL_COUNTS[self._device.type] // pixel_count)
        # A custom network's output for one image may depend on the padding images.
        self._pads_chunks = source.is_builtin and self._device.type == "cuda"

    @torch.no_grad()
    def preprocess(self, images: Tensor) -> Preprocessed:
        return Preprocessed(torch.cat([self._standardize(chunk) for chunk in images.split(self._chunk_size)]))

    def compute_logits(self, images: Tensor | Preprocessed) -> Tensor:
        """Return masked logits for uint8 N x H x W x C images or preprocessed images."""
        return self._run_chunks(images, self._network.head)

    def compute_features(self, images: Tensor | Preprocessed) -> Tensor:
        return self._run_chunks(images, Tensor.float)

    @torch.no_grad()
    def refresh_weights(self) -> None:
        if self.is_stale:
            self._graphs.run(id(self), lambda _: self._copy_source_weights())
            self.is_stale = False

    @torch.no_grad()
    def _run_chunks(self, images: Tensor | Preprocessed, head: Callable[[Tensor], Tensor]) -> Tensor:
        self.refresh_weights()
        outputs = []
        graph_name, forward = (id(self), head), partial(self._forward, head)
        # A custom layer may draw random numbers in evaluation mode.
        with autocast(self._device, self._precision), seed_global_generators(0, self._device):
            for start, size in self._plan_chunks(len(images)):
                chunk = images[start : start + size]
                inputs = chunk.inputs if isinstance(chunk, Preprocessed) else self._standardize(chunk)
                if len(chunk) < size:
                    inputs = nn.functional.pad(inputs, (0, 0, 0, 0, 0, 0, 0, size - len(chunk)))
                outputs.append(self._graphs.run(graph_name, forward, inputs)[: len(chunk)])
        return torch.cat(outputs)

    def _forward(self, head: Callable[[Tensor], Tensor], _: torch.Generator, inputs: Tensor) -> Tensor:
        return head(self._network.features(inputs))

    def _plan_chunks(self, image_count: int) -> Iterator[tuple[int, int]]:
        """Yield the start index and padded size of each chunk."""
        sizes = [max(1, self._chunk_size >> shift) for shift in range(_CHUNK_SIZE_COUNT)]
        start = 0
        while start < image_count:
            size = min(self._chunk_size, image_count - start)
            if self._pads_chunks:
                size = next((candidate for candidate in sizes if candidate < size + sizes[-1]), sizes[-1])
            yield start, size
            start += size

    def _standardize(self, images: Tensor) -> Tensor:
        pixels = to_pixels(copy_to_device(images, self._device))
        return self._network.standardize(pixels).to(self._input_dtype)

    def _copy_source_weights(self) -> None:
        if self._update_source is not None:
            self._update_source()
        targets, sources = get_named_tensors(self._network), get_named_tensors(self.source)
        copy_tensors(list(targets.values()), [sources[name] for name in targets])
        self._folded_layers.load_weights()


class Encoder:
    """A frozen backbone that converts each image to features. Several threads may call it at once."""

    def __init__(self, network: Classifier, precision: Precision) -> None:
        self.network = network.requires_grad_(False).eval()
        self._precision = precision
        self._snapshot: Snapshot | None = None

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_snapshot": None}

    @property
    def feature_count(self) -> int:
        return self.network.head.feature_count

    def __call__(self, inputs: Tensor) -> Tensor:
        with allow_concurrent_inference(self.network.mean.device):
            if (snapshot := self._snapshot) is None:
                snapshot = Snapshot(self.network, self._precision)
                snapshot.refresh_weights()
                self._snapshot = snapshot
            features = snapshot.compute_features(inputs)
        if not features.isfinite().all():
            raise InputError("The frozen model's features are not finite. Check its weights, mean and std.")
        return features

    def state_dict(self) -> State:
        return get_named_tensors(self.network)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        copy_state(self.state_dict(), state)
        self._snapshot = None


class FoldedConv(nn.Module):
    """The evaluation-mode equivalent of `ConvNorm`, with channels zero-padded to `channel_alignment`."""

    def __init__(
        self, conv: nn.Conv2d, activation: Activation, dtype: torch.dtype, channel_alignment: int = 1
    ) -> None:
        super().__init__()
        output_padding, input_padding = (-size % channel_alignment for size in conv.weight.shape[:2])
        padding = (0, 0, 0, 0, 0, input_padding, 0, output_padding)
        self.weight = nn.functional.pad(conv.weight.detach().to(dtype), padding)
        self.bias = self.weight.new_zeros(len(self.weight))
        self.stride = conv.stride
        self.padding = conv.padding
        self.activation = activation

    def load_weights(self, weight: Tensor, scale: Tensor, bias: Tensor) -> None:
        out_channels, in_channels = weight.shape[:2]
        torch.mul(weight, scale.view(-1, 1, 1, 1), out=self.weight[:out_channels, :in_channels])
        self.bias[:out_channels] = bias

    def forward(self, maps: Tensor, residual: Tensor | None = None) -> Tensor:
        if channel_padding := self.weight.shape[1] - maps.shape[1]:
            maps = nn.functional.pad(maps.permute(0, 2, 3, 1), (0, channel_padding)).permute(0, 3, 1, 2)
        return self.convolve(maps, residual)

    def convolve(self, maps: Tensor, residual: Tensor | None) -> Tensor:
        maps = nn.functional.conv2d(maps, self.weight, self.bias, self.stride, self.padding)
        return add_and_activate(maps, residual, self.activation)


class _OneDnnConv(FoldedConv):
    """Fuses the residual sum and the activation into a oneDNN convolution, as `torch.compile` does."""

    _packed_input_shape: torch.Size | None = None

    def load_weights(self, weight: Tensor, scale: Tensor, bias: Tensor) -> None:
        super().load_weights(weight, scale, bias)
        self._packed_input_shape = None

    def convolve(self, maps: Tensor, residual: Tensor | None) -> Tensor:
        operators = torch.ops.mkldnn
        geometry = (self.padding, self.stride, (1, 1), 1)
        # The optimal weight layout depends on the input shape; any other is converted on every call.
        if maps.shape != self._packed_input_shape:
            self._packed_weight = operators._reorder_convolution_weight(self.weight, *geometry, maps.shape)
            self._packed_input_shape = maps.shape
        arguments = (self._packed_weight, self.bias, *geometry)
        # The fused sum writes to `residual` while it reads `maps`, and does not support SiLU.
        if residual is maps or (self.activation == "silu" and residual is not None):
            maps = operators._convolution_pointwise(maps, *arguments, "none", [], "")
            return add_and_activate(maps, residual, self.activation)
        activation: tuple[object, ...] = ("swish" if self.activation == "silu" else self.activation, [], "")
        output: Tensor = (
            operators._convolution_pointwise(maps, *arguments, *activation)
            if residual is None
            else operators._convolution_pointwise_.binary(residual, maps, *arguments, "add", 1.0, *activation)
        )
        return output


class _FoldedWinogradConv(_OneDnnConv):
    """Uses Winograd convolution where the input is large enough for it to be faster."""

    def convolve(self, maps: Tensor, residual: Tensor | None) -> Tensor:
        if not winograd.is_faster_for_input(maps):
            return super().convolve(maps, residual)
        maps = winograd.compute_convolution(maps, self.weight).add_(self.bias.view(-1, 1, 1))
        return add_and_activate(maps, residual, self.activation)


class _CudnnConv(FoldedConv):
    """Fuses the bias, the residual sum and ReLU into a cuDNN convolution."""

    def convolve(self, maps: Tensor, residual: Tensor | None) -> Tensor:
        if self.activation != "relu":
            return super().convolve(maps, residual)
        arguments = (self.bias, self.stride, self.padding, (1, 1), 1)
        if residual is None:
            return torch.cudnn_convolution_relu(maps, self.weight, *arguments)  # type: ignore[arg-type]
        return torch.cudnn_convolution_add_relu(maps, self.weight, residual, 1.0, *arguments)  # type: ignore[arg-type]


def create_folded_conv(
    conv: nn.Conv2d, activation: Activation, dtype: torch.dtype, *, is_builtin: bool
) -> FoldedConv:
    """Return the fastest folded implementation of `conv` on its device.

    Channels are padded only in built-in networks, where every consumer of the output is also folded.
    """
    weight = conv.weight
    if weight.is_cuda and is_builtin and torch.version.cuda and torch.backends.cudnn.enabled:
        can_fuse = torch.cuda.get_device_capability(weight.device) >= (8, 0)
        return (_CudnnConv if can_fuse else FoldedConv)(conv, activation, dtype, _CUDA_CHANNEL_ALIGNMENT)
    can_fuse = weight.is_cpu and torch.backends.mkldnn.is_available()
    if can_fuse and dtype == torch.bfloat16:
        can_fuse = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if can_fuse and winograd.supports_layer(conv):
        return _FoldedWinogradConv(conv, activation, dtype)
    return (_OneDnnConv if can_fuse else FoldedConv)(conv, activation, dtype)


class _FoldedLayers:
    """Replaces the convolutions of `target` with folded ones, which `load_weights` fills from `source`."""

    def __init__(self, target: nn.Module, source: Classifier, dtype: torch.dtype) -> None:
        self._normalized: list[tuple[FoldedConv, ConvNorm]] = []
        self._unnormalized: list[tuple[FoldedConv, nn.Conv2d]] = []
        for name, layer in source.named_modules():
            if type(layer) is ConvNorm:
                folded = create_folded_conv(layer.conv, layer.activation, dtype, is_builtin=source.is_builtin)
                self._normalized.append((folded, layer))
                target.set_submodule(name, folded)
            elif type(layer) is PoolingStage:
                # Its BatchNorm is not folded, because a negative scale does not commute with max pooling.
                folded = create_folded_conv(layer.conv, "none", dtype, is_builtin=source.is_builtin)
                self._unnormalized.append((folded, layer.conv))
                target.set_submodule(f"{name}.conv", folded)

    def __bool__(self) -> bool:
        return bool(self._normalized)

    def load_weights(self) -> None:
        """Fold in fp32, so that each weight is rounded only once."""
        if not self:
            return
        gains, shifts, means, variances, epsilons = (
            [getattr(layer.norm, name) for _, layer in self._normalized]
            for name in ("weight", "bias", "running_mean", "running_var", "eps")
        )
        scales = torch._foreach_mul(gains, torch._foreach_rsqrt(torch._foreach_add(variances, epsilons)))
        biases = torch._foreach_sub(shifts, torch._foreach_mul(means, scales))
        for (folded, layer), scale, bias in zip(self._normalized, scales, biases, strict=True):
            folded.load_weights(layer.conv.weight, scale, bias)
        for folded, conv in self._unnormalized:
            folded.load_weights(conv.weight, conv.weight.new_ones(1), conv.weight.new_zeros(1))
