"""Replacement layers for training on a CPU, and their selection."""

from typing import Any

import torch
from torch import Tensor, nn

from steadylearn.engine.device import Precision
from steadylearn.engine.winograd import convert_to_winograd
from steadylearn.networks import ConvNorm

_PIXELS_PER_ROW = 8
_VECTOR_WIDTH = 16


def select_kernels(backbone: nn.Module, precision: Precision, *, is_builtin: bool) -> None:
    """Adapt a new backbone in place for training on a CPU. A custom backbone keeps its layer types."""
    if is_builtin:
        use_packed_batch_norm(backbone)
        convert_to_winograd(backbone)
    if precision == "bf16":
        _pad_single_column_inputs(backbone)


def use_packed_batch_norm(backbone: nn.Module) -> None:
    """Replace each BatchNorm whose channel count is not a multiple of the SIMD vector width."""
    for layer in backbone.modules():
        if isinstance(layer, ConvNorm) and layer.norm.num_features % _VECTOR_WIDTH:
            layer.norm = PackedBatchNorm(layer.norm.num_features)


class PackedBatchNorm(nn.BatchNorm2d):
    """`nn.BatchNorm2d` for narrow layers, with the same state and, up to rounding, the same results.

    PyTorch's channels-last kernels vectorize over channels and process the remainder with scalar code,
    which is several times slower at 20 channels. This layer packs 8 pixels into one row of 8 x C values
    and then merges the 8 partial statistics of each channel.
    """

    def forward(self, input: Tensor) -> Tensor:
        pixel_count = input.numel() // self.num_features
        if not self.training or pixel_count % _PIXELS_PER_ROW or pixel_count < 2 * _PIXELS_PER_ROW:
            return super().forward(input)
        assert self.running_mean is not None and self.running_var is not None
        assert self.num_batches_tracked is not None and self.momentum is not None
        with torch.no_grad():
            # Passing fp32 running statistics makes the kernel accumulate in fp32.
            scratch_statistics = self.running_mean.new_zeros(2, _PIXELS_PER_ROW * self.num_features)
            partial_statistics = torch.batch_norm_update_stats(
                _pack_rows(input), scratch_statistics[0], scratch_statistics[1], 0.0
            )
            means, variances = (statistic.view(_PIXELS_PER_ROW, -1) for statistic in partial_statistics)
            mean = means.mean(0)
            variance = (variances + (means - mean).square()).mean(0)
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance * (pixel_count / (pixel_count - 1)), self.momentum)
            self.num_batches_tracked.add_(1)
        output: Tensor = _PackedNormFunction.apply(input, self.weight, self.bias, mean, variance, self.eps)
        return output


class _PackedNormFunction(torch.autograd.Function):
    """Normalizes by the batch's mean and variance, and differentiates through both."""

    @staticmethod
    def forward(
        ctx: Any,
        feature_maps: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        variance: Tensor,
        eps: float,
    ) -> Tensor:
        weight, bias, mean, variance = _tile_vectors(weight, bias, mean, variance)
        ctx.save_for_backward(feature_maps, weight, mean, variance)
        ctx.eps = eps
        rows = nn.functional.batch_norm(_pack_rows(feature_maps), mean, variance, weight, bias, eps=eps)
        # Autograd forbids in-place changes, such as ReLU's, to a view that a custom function returns.
        return _unpack_rows(rows, feature_maps.shape).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        feature_maps, weight, mean, variance = ctx.saved_tensors
        rows = _pack_rows(feature_maps)
        input_gradient, *partial_sums = torch.ops.aten.native_batch_norm_backward(
            _pack_rows(gradient), rows, weight, mean, variance, None, None, False, ctx.eps, [True] * 3
        )
        weight_gradient, bias_gradient = (sums.view(_PIXELS_PER_ROW, -1).sum(0) for sums in partial_sums)
        # The gradient through the mean and variance is an affine function of the normalized input.
        slope, offset = _tile_vectors(weight_gradient, bias_gradient) * (
            weight * (variance + ctx.eps).rsqrt() / (len(rows) * _PIXELS_PER_ROW)
        )
        input_gradient -= nn.functional.batch_norm(rows, mean, variance, slope, offset, eps=ctx.eps)
        return (
            _unpack_rows(input_gradient, feature_maps.shape),
            weight_gradient,
            bias_gradient,
            None,
            None,
            None,
        )


def _pack_rows(feature_maps: Tensor) -> Tensor:
    return feature_maps.permute(0, 2, 3, 1).reshape(-1, _PIXELS_PER_ROW * feature_maps.shape[1])


def _unpack_rows(rows: Tensor, shape: torch.Size) -> Tensor:
    image_count, channel_count, height, width = shape
    return rows.view(image_count, height, width, channel_count).permute(0, 3, 1, 2)


def _tile_vectors(*vectors: Tensor) -> Tensor:
    return torch.stack(vectors).repeat(1, _PIXELS_PER_ROW)


def _pad_single_column_inputs(backbone: nn.Module) -> None:
    """Avoid oneDNN's incorrect bf16 weight gradient for strided convolutions on inputs of width 1.

    The hook appends a zero column, which equals the convolution's implicit padding.
    """
    for layer in backbone.modules():
        if type(layer) is nn.Conv2d and layer.padding_mode == "zeros" and layer.stride[1] > 1:
            kernel_span = layer.dilation[1] * (layer.kernel_size[1] - 1)
            if kernel_span and kernel_span == 2 * int(layer.padding[1]):
                layer.register_forward_pre_hook(_append_zero_column)


def _append_zero_column(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | None:
    return nn.functional.pad(inputs[0], (0, 1)) if inputs and inputs[0].shape[-1] == 1 else None
