"""Winograd F(4 x 4, 3 x 3) convolution in fp32 on a CPU (Lavin and Gray, 2016).

A 4 x 4 output tile depends on a 6 x 6 input patch. In the transformed basis it needs 36 multiplications per
channel pair instead of 144. Those grow quadratically with the channel count and the transforms linearly,
so only wide layers are faster. bf16 is too imprecise for the transforms.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

_TILE_SIZE, _PATCH_SIZE = 4, 6
# Interpolation points, besides infinity. They give less rounding error than integers.
_INTERPOLATION_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
# With AVX-512, oneDNN's direct convolution is faster for the built-in networks.
_IS_FASTER_ON_THIS_CPU = torch.backends.cpu.get_cpu_capability() == "AVX2"
# Measured thresholds, outside which oneDNN's direct convolution is faster.
_MIN_FORWARD_CHANNELS, _MIN_BACKWARD_CHANNELS = 64, 32
_MIN_TILE_COUNT, _MAX_CHANNELS_PER_TILE, _MAX_TILES_PER_IMAGE, _MIN_TILE_OCCUPANCY = 32, 8, 1024, 0.55
# The number of tiles that fit in the CPU cache.
_TILE_CHUNK_SIZE = 256


def _build_vandermonde_matrix(coefficient_count: int) -> Tensor:
    """Return the matrix that maps polynomial coefficients to values at the interpolation points."""
    rows = [[point**power for power in range(coefficient_count)] for point in _INTERPOLATION_POINTS]
    return torch.tensor([*rows, [0] * (coefficient_count - 1) + [1]], dtype=torch.float64, device="cpu")


with torch.inference_mode(False):  # The module may first be imported in inference mode.
    _KERNEL_TRANSFORM, _TILE_TRANSFORM, _PATCH_TRANSFORM = (
        torch.kron(matrix.contiguous(), matrix.contiguous()).float()
        for matrix in (
            _build_vandermonde_matrix(3),
            _build_vandermonde_matrix(_TILE_SIZE),
            _build_vandermonde_matrix(_PATCH_SIZE).inverse().T,
        )
    )


def convert_to_winograd(backbone: nn.Module) -> None:
    """Convert the supported convolutions of a built-in backbone to `WinogradConv`, in place."""
    for layer in backbone.modules():
        if type(layer) is nn.Conv2d and supports_layer(layer, _MIN_BACKWARD_CHANNELS):
            layer.__class__ = WinogradConv


def supports_layer(conv: nn.Conv2d, min_channels: int = _MIN_FORWARD_CHANNELS) -> bool:
    return (
        _IS_FASTER_ON_THIS_CPU
        and (conv.bias, conv.padding_mode, conv.groups, conv.kernel_size) == (None, "zeros", 1, (3, 3))
        and conv.stride == conv.padding == conv.dilation == (1, 1)
        and min(conv.in_channels, conv.out_channels) >= min_channels
    )


def is_faster_for_input(feature_maps: Tensor) -> bool:
    """Return True if `feature_maps` has the tile count and occupancy to amortize the transforms."""
    if not _is_eager_fp32(feature_maps):
        return False
    tiles_per_image = math.prod(_get_grid_shape(feature_maps))
    occupancy = feature_maps.shape[2] * feature_maps.shape[3] / (tiles_per_image * _TILE_SIZE**2)
    return (
        len(feature_maps) * tiles_per_image
        >= max(_MIN_TILE_COUNT, feature_maps.shape[1] // _MAX_CHANNELS_PER_TILE)
        and tiles_per_image <= _MAX_TILES_PER_IMAGE
        and occupancy >= _MIN_TILE_OCCUPANCY
    )


def _is_eager_fp32(feature_maps: Tensor) -> bool:
    """Return False under export, tracing, `torch.func` and reduced-precision matrix products."""
    if torch.compiler.is_compiling() or isinstance(feature_maps, torch.fx.Proxy):
        return False
    onednn: Any = torch.backends.mkldnn
    return (
        feature_maps.is_cpu
        and feature_maps.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and onednn.matmul.fp32_precision in ("none", "ieee")
        and not torch._C._are_functorch_transforms_active()
    )


class WinogradConv(nn.Conv2d):
    """`nn.Conv2d` with the same state and, up to rounding, the same results."""

    def forward(self, input: Tensor) -> Tensor:
        if not is_faster_for_input(input):
            return super().forward(input)
        output: Tensor = _WinogradFunction.apply(input, self.weight, supports_layer(self))
        return output


def compute_convolution(feature_maps: Tensor, weight: Tensor) -> Tensor:
    """Return the convolution with padding 1, in channels-last layout."""
    kernels, output = _transform_kernels(weight), _allocate_tiles(feature_maps, len(weight))
    for chunk in _split_chunks(feature_maps):
        products = _transform_patches(_PATCH_TRANSFORM, feature_maps[chunk]) @ kernels.mT
        _write_tiles(output[chunk], _TILE_TRANSFORM, products)
    return _merge_tiles(output, feature_maps.shape)


class _WinogradFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, feature_maps: Tensor, weight: Tensor, uses_winograd_forward: bool) -> Tensor:
        ctx.save_for_backward(feature_maps, weight)
        if uses_winograd_forward:
            return compute_convolution(feature_maps, weight)
        return nn.functional.conv2d(feature_maps, weight, padding=1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        with torch.autocast("cpu", enabled=False):
            return *_compute_gradients(gradient, *ctx.saved_tensors), None


def _compute_gradients(gradient: Tensor, feature_maps: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the input and weight gradients. Flipping both transforms equals flipping the kernels."""
    kernels = _transform_kernels(weight)
    patch_transform, tile_transform = _PATCH_TRANSFORM.flip(1), _TILE_TRANSFORM.flip(1)
    input_gradient = _allocate_tiles(feature_maps, feature_maps.shape[1])
    kernel_gradient = kernels.new_empty(kernels.shape)
    for chunk in _split_chunks(feature_maps):
        patches = _transform_patches(patch_transform, gradient[chunk])
        _write_tiles(input_gradient[chunk], tile_transform, patches @ kernels)
        tiles = _transform_patches(tile_transform, feature_maps[chunk])
        kernel_gradient.baddbmm_(patches.mT, tiles, beta=int(chunk.start > 0))
    weight_gradient = _apply_transform(_KERNEL_TRANSFORM.T, kernel_gradient.transpose(0, 1))
    return (
        _merge_tiles(input_gradient, feature_maps.shape),
        weight_gradient.view(len(weight), 3, 3, -1).permute(0, 3, 1, 2),
    )


def _transform_kernels(weight: Tensor) -> Tensor:
    """Return 36 x out_channels x in_channels. Not cached, because it is four times the weight's size."""
    return _apply_transform(_KERNEL_TRANSFORM, weight.permute(0, 2, 3, 1).flatten(1, 2)).transpose(0, 1)


def _apply_transform(transform: Tensor, matrices: Tensor) -> Tensor:
    """Return `transform @ matrices` as a batched product, which parallelizes better for few rows."""
    return transform.expand(len(matrices), -1, -1).bmm(matrices)


def _get_grid_shape(feature_maps: Tensor) -> tuple[int, int]:
    return math.ceil(feature_maps.shape[2] / _TILE_SIZE), math.ceil(feature_maps.shape[3] / _TILE_SIZE)


def _split_chunks(feature_maps: Tensor) -> list[slice]:
    chunk_count = math.ceil(len(feature_maps) * math.prod(_get_grid_shape(feature_maps)) / _TILE_CHUNK_SIZE)
    chunk_size = math.ceil(len(feature_maps) / chunk_count)
    return [slice(start, start + chunk_size) for start in range(0, len(feature_maps), chunk_size)]


def _transform_patches(transform: Tensor, feature_maps: Tensor) -> Tensor:
    """Transform each patch or tile, depending on the size of `transform`, to 36 x tiles x channels."""
    window_size = _PATCH_SIZE if transform.shape[1] == _PATCH_SIZE**2 else _TILE_SIZE
    border, (height, width) = (window_size - _TILE_SIZE) // 2, feature_maps.shape[2:]
    padding = (0, 0, border, border + -width % _TILE_SIZE, border, border + -height % _TILE_SIZE)
    pixels = feature_maps.permute(0, 2, 3, 1)
    if any(padding):
        pixels = nn.functional.pad(pixels, padding)
    patches = pixels.unfold(1, window_size, _TILE_SIZE).unfold(2, window_size, _TILE_SIZE).movedim(3, -1)
    patches = patches.reshape(-1, window_size**2, feature_maps.shape[1])
    return _apply_transform(transform, patches).transpose(0, 1)


def _allocate_tiles(feature_maps: Tensor, channel_count: int) -> Tensor:
    row_count, column_count = _get_grid_shape(feature_maps)
    return feature_maps.new_empty(
        len(feature_maps), row_count, _TILE_SIZE, column_count, _TILE_SIZE, channel_count
    )


def _write_tiles(output: Tensor, transform: Tensor, products: Tensor) -> None:
    tiles = output.transpose(2, 3)
    tiles.copy_(_apply_transform(transform.T, products.transpose(0, 1)).view(tiles.shape))


def _merge_tiles(tiles: Tensor, shape: torch.Size) -> Tensor:
    feature_maps = tiles.flatten(3, 4).flatten(1, 2)[:, : shape[2], : shape[3]].permute(0, 3, 1, 2)
    return feature_maps.contiguous(memory_format=torch.channels_last)
