"""Built-in backbones, timm backbones, the growing classification head, and the classifier that joins them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from steadylearn.errors import InputError, make_unknown_name_error
from steadylearn.tensors import copy_module, pad_rows

__all__ = ["BACKBONES", "MASKED_LOGIT", "Classifier", "GrowingHead", "Outputs", "to_pixels"]

Activation = Literal["relu", "silu", "none"]
FeatureLayout = Literal["auto", "channels-first", "channels-last"]

# Finite, so that 0 * logit is 0 in a soft-target loss. Its softmax probability is still exactly 0.
MASKED_LOGIT = -1e9
INITIAL_CAPACITY = 16
TIMM_PREFIX = "timm/"

# The exception types with which PyTorch, torchvision and timm modules reject an input shape.
_FORWARD_ERRORS = (AssertionError, IndexError, RuntimeError, TypeError, ValueError)
_INITIALIZER_NAMES = {"uniform_", "normal_", "erfinv_", "kaiming_uniform_", "kaiming_normal_"}


class ConvNorm(nn.Module):
    """Convolution, BatchNorm, optional residual addition and activation. The engine folds it for inference.

    A folded `forward` may overwrite `residual`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 3,
        stride: int = 1,
        activation: Activation = "relu",
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
        self.norm = nn.BatchNorm2d(out_channels)
        self.activation = activation

    def forward(self, feature_maps: Tensor, residual: Tensor | None = None) -> Tensor:
        return add_and_activate(self.norm(self.conv(feature_maps)), residual, self.activation)


def add_and_activate(feature_maps: Tensor, residual: Tensor | None, activation: Activation) -> Tensor:
    """Add `residual` and apply `activation`, in place where possible."""
    if residual is not None:
        feature_maps += residual
    if activation == "silu":
        return nn.functional.silu(feature_maps)
    return feature_maps.relu_() if activation == "relu" else feature_maps


class Whitening(nn.Module):
    """Decompose 2 x 2 patches in a Haar and opponent-color basis, and normalize each component's variance.

    These components are nearly uncorrelated in photos, so the filters need no training data.
    """

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        color_basis = torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]])[:channel_count, :channel_count]
        haar_basis = torch.tensor([[1.0, 1], [1, -1]])
        color_basis = nn.functional.normalize(color_basis)
        filters = torch.einsum("ac,by,dx->abdcyx", color_basis, haar_basis, haar_basis) / 2
        self.filters = nn.Buffer(filters.reshape(-1, channel_count, 2, 2))
        # The large eps limits the amplification of high-frequency chroma, which is mostly noise.
        self.norm = nn.BatchNorm2d(len(self.filters), eps=5e-4, affine=False)

    def forward(self, images: Tensor) -> Tensor:
        padding = [int(side == 1) for side in images.shape[2:]]
        feature_maps: Tensor = self.norm(nn.functional.conv2d(images, self.filters, padding=padding))
        return feature_maps


class ResidualBlock(nn.Module):
    """The basic block of ResNet-18."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.first = ConvNorm(in_channels, out_channels, stride=stride)
        self.second = ConvNorm(out_channels, out_channels)
        self.shortcut = (
            nn.Identity() if stride == 1 else ConvNorm(in_channels, out_channels, 1, stride, "none")
        )

    def forward(self, feature_maps: Tensor) -> Tensor:
        output: Tensor = self.second(self.first(feature_maps), self.shortcut(feature_maps))
        return output


class PoolingStage(nn.Module):
    """A stage that max-pools before BatchNorm, which saves 75% of the elementwise work (Page, 2019)."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(out_channels)
        self.residual = ConvNorm(out_channels, out_channels, activation="silu")

    def forward(self, feature_maps: Tensor) -> Tensor:
        pooled = nn.functional.max_pool2d(self.conv(feature_maps), 2, ceil_mode=True)
        feature_maps = add_and_activate(self.norm(pooled), None, self.residual.activation)
        output: Tensor = self.residual(feature_maps, feature_maps)
        return output


def build_resnet18(channel_count: int, width: int, imagenet_stem: bool = False) -> nn.Module:
    """Build ResNet-18. The default stem is a 3 x 3 convolution without stride or max pooling."""
    layers: list[nn.Module] = (
        [ConvNorm(channel_count, width, 7, 2), nn.MaxPool2d(3, 2, 1)]
        if imagenet_stem
        else [ConvNorm(channel_count, width)]
    )
    for stride in (1, 2, 2, 2):
        in_channels, width = width, width * stride
        layers += [ResidualBlock(in_channels, width, stride), ResidualBlock(width, width, 1)]
    return nn.Sequential(*layers)


def build_small_cnn(channel_count: int) -> nn.Module:
    """Build a network of four convolutions."""
    return nn.Sequential(
        ConvNorm(channel_count, 32, stride=2),
        ConvNorm(32, 32),
        ConvNorm(32, 64, stride=2),
        ConvNorm(64, 64),
    )


def build_wide_cnn(channel_count: int) -> nn.Module:
    """Build six wide convolutions, which converge in fewer steps than a slim ResNet of equal size."""
    stages = PoolingStage(4 * channel_count, 64), PoolingStage(64, 128), PoolingStage(128, 256)
    return nn.Sequential(Whitening(channel_count), *stages)


BACKBONES: dict[str, Callable[[int], nn.Module]] = {
    "wide-cnn": build_wide_cnn,
    "slim-resnet18": partial(build_resnet18, width=20),
    "resnet18": partial(build_resnet18, width=64),
    "resnet18-imagenet": partial(build_resnet18, width=64, imagenet_stem=True),
    "small-cnn": build_small_cnn,
}
"""Builders of the built-in backbones by model name. Each takes the number of input channels."""


def get_timm_config(name: str) -> Any:
    """Return the `PretrainedCfg` of `timm/NAME`."""
    timm, name = _import_timm(), name.removeprefix(TIMM_PREFIX)
    known_names = timm.list_pretrained()
    if name not in known_names and not any(known.startswith(f"{name}.") for known in known_names):
        message = str(make_unknown_name_error("timm model", name, known_names)).partition(" Choose from")[0]
        raise InputError(f"{message} timm.list_pretrained() returns all names.")
    return timm.get_pretrained_cfg(name)


def get_timm_settings(name: str, *, crop: bool) -> dict[str, Any]:
    """Return the full name and preprocessing settings of `timm/NAME`, with its `crop_mode` if `crop`."""
    config = get_timm_config(name)
    return {
        "model": f"{TIMM_PREFIX}{config.architecture}.{config.tag}" if config.tag else name,
        "image_size": tuple(config.input_size[1:]),
        "interpolation": "bilinear" if config.interpolation == "bilinear" else "bicubic",
        "mean": tuple(config.mean),
        "std": tuple(config.std),
    } | ({"crop_mode": config.crop_mode} if crop else {})


class SkipInitialization(TorchFunctionMode):
    """In this thread, fill parameters with zeros instead of random numbers, which take most of a build."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        tensor = args[0] if args else kwargs.get("tensor")
        if isinstance(tensor, nn.Parameter) and getattr(func, "__name__", "") in _INITIALIZER_NAMES:
            tensor.detach().zero_()
            return tensor
        return func(*args, **kwargs)


def create_timm_model(name: str, image_size: tuple[int, ...], *, pretrained: bool) -> nn.Module:
    """Create `timm/NAME` without its head, for images of `image_size` (height, width)."""
    config = get_timm_config(name)
    create_model = partial(_import_timm().create_model, name.removeprefix(TIMM_PREFIX), num_classes=0)
    with torch.random.fork_rng(devices=[]):
        if config.fixed_input_size and image_size != tuple(config.input_size[1:]):
            with SkipInitialization():
                # `img_size` resamples position embeddings, so a model that runs without it keeps its weights.
                if _try_forward(create_model(False).eval(), torch.zeros(1, 3, *image_size)) is None:
                    create_model = partial(create_model, img_size=image_size)
                    with _translate_forward_errors((*image_size, 3)):
                        create_model(False)
        try:
            model: nn.Module = create_model(pretrained)
        except Exception as error:  # The errors of the hub client have no common base class.
            reason = str(error).strip().partition("\n")[0]
            raise OSError(f"Cannot load the weights of {name}: {reason}") from error
    return model


def _import_timm() -> ModuleType:
    try:
        import timm
    except ImportError:
        raise InputError("Pretrained models require timm. Install it with: pip install timm") from None
    return timm


class GrowingHead(nn.Module):
    """A linear layer with masked spare rows, so that adding a class rarely changes a tensor's shape.

    Args:
        feature_count: The number of input features.

    Attributes:
        active: A boolean mask of the rows that belong to a class. Other rows output `MASKED_LOGIT`.

    Examples:
        >>> head = GrowingHead(8)
        >>> head.reserve_classes(20)
        >>> head.capacity
        32
    """

    active: Tensor

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(INITIAL_CAPACITY, feature_count))
        self.bias = nn.Parameter(torch.zeros(INITIAL_CAPACITY))
        self.register_buffer("active", torch.zeros(INITIAL_CAPACITY, dtype=torch.bool))

    @property
    def capacity(self) -> int:
        """The number of rows, including spare rows."""
        return len(self.active)

    @property
    def feature_count(self) -> int:
        """The number of input features."""
        return self.weight.shape[1]

    def forward(self, features: Tensor) -> Tensor:
        """Return N x `capacity` masked logits."""
        # bf16 logits would often tie, and fp32 costs no measurable time in a layer of this size.
        with torch.autocast(features.device.type, enabled=False):
            logits = nn.functional.linear(features.float(), self.weight, self.bias)
        return logits.masked_fill(~self.active, MASKED_LOGIT)

    @torch.no_grad()
    def reserve_classes(self, class_count: int) -> None:
        """Double `capacity` until it is at least `class_count`."""
        while self.capacity < class_count:
            row_count = 2 * self.capacity
            self.weight = nn.Parameter(pad_rows(self.weight, row_count), self.weight.requires_grad)
            self.bias = nn.Parameter(pad_rows(self.bias, row_count), self.bias.requires_grad)
            self.active = pad_rows(self.active, row_count)

    @torch.no_grad()
    def activate_row(self, row: int, generator: torch.Generator) -> None:
        """Unmask `row` and initialize it with the distribution of `nn.Linear`."""
        values = (2 * torch.rand(self.feature_count + 1, generator=generator) - 1) / self.feature_count**0.5
        self.weight[row] = values[:-1]
        self.bias[row] = values[-1]
        self.active[row] = True


class Outputs(NamedTuple):
    """The result of one forward pass.

    Attributes:
        features: The N x F inputs of the head.
        logits: The N x capacity masked logits.
    """

    features: Tensor
    logits: Tensor


class Classifier(nn.Module):
    """Standardization, backbone, pooling and head: the network that a method's `loss` receives.

    It maps N x C x H x W pixels in [0, 1], or N x D vectors, to masked logits.

    Args:
        backbone: A module that returns N x F features or 4-D feature maps.
        image_shape: (H, W, C) for images, or (D,) for vectors.
        mean: One value, or one per channel, that is subtracted from the inputs.
        std: One value, or one per channel, by which the inputs are then divided.
        pooling_window: The side of the average pooling window. None pools globally.
        feature_layout: The position of the channel axis in the feature maps. "auto" detects it.

    Attributes:
        index: The position of this network, or of its original, among the networks of a learner.
        is_builtin: Whether the backbone comes from `BACKBONES`.

    Raises:
        InputError: If `backbone` rejects `image_shape`, or its output is not a 2-D or 4-D tensor.

    Examples:
        >>> network = Classifier(nn.Conv2d(3, 4, 3), (8, 8, 3), mean=[0.5], std=[0.25])
        >>> network.outputs(torch.zeros(2, 3, 8, 8)).features.shape
        torch.Size([2, 4])
    """

    mean: Tensor
    std: Tensor
    index = 0
    is_builtin = False

    def __init__(
        self,
        backbone: nn.Module,
        image_shape: Sequence[int],
        mean: Sequence[float],
        std: Sequence[float],
        pooling_window: int | None = None,
        feature_layout: FeatureLayout = "channels-first",
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.pooling_window = pooling_window
        self.image_shape = tuple(image_shape)
        broadcast_shape = (-1, 1, 1)[: len(image_shape)]
        self.register_buffer("mean", torch.tensor(mean).view(broadcast_shape))
        self.register_buffer("std", torch.tensor(std).view(broadcast_shape))
        self.channels_last = False

        self.eval()
        with torch.no_grad(), _translate_forward_errors(self.image_shape):
            if any(map(nn.parameter.is_lazy, backbone.parameters())):
                backbone(self.standardize(self._make_example()))
            self._set_memory_format(channels_last=len(self.image_shape) == 3)
            inputs = self.standardize(self._make_example())
            if (output := _try_forward(backbone, inputs)) is None:
                # A backbone that flattens with `Tensor.view` supports only the contiguous memory format.
                self._set_memory_format(channels_last=False)
                inputs = self.standardize(self._make_example())
                output = backbone(inputs)
            self._has_channels_last_output = feature_layout == "channels-last" or (
                feature_layout == "auto" and _is_channels_last_output(backbone, inputs, output)
            )
            feature_count = self._pool_output(output, len(inputs)).shape[1]
        self.head = GrowingHead(feature_count)

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the masked logits of `pixels`."""
        return self.outputs(pixels).logits

    def outputs(self, pixels: Tensor) -> Outputs:
        """Return the features and masked logits of `pixels` from one forward pass."""
        features = self.features(self.standardize(pixels))
        return Outputs(features, self.head(features))

    def standardize(self, pixels: Tensor) -> Tensor:
        """Return `(pixels - mean) / std` in the memory format of the backbone."""
        memory_format = self._get_memory_format()
        standardized = (pixels - self.mean) / self.std
        return standardized.to(memory_format=memory_format).contiguous(memory_format=memory_format)

    def features(self, inputs: Tensor) -> Tensor:
        """Return the N x F pooled features of standardized `inputs`."""
        return self._pool_output(self.backbone(inputs), len(inputs))

    @torch.no_grad()
    def validate_training_output(self) -> None:
        """Raise `InputError` if the backbone's output is invalid in training mode. Runs on a copy."""
        device = self.mean.device
        devices = [] if device.type == "cpu" else [device]
        with (
            torch.random.fork_rng(devices, device_type=device.type),
            _translate_forward_errors(self.image_shape),
        ):
            copy_module(self).outputs(self._make_example())

    def _make_example(self) -> Tensor:
        return self.mean.new_zeros(2, self.image_shape[-1], *self.image_shape[:-1])

    def _get_memory_format(self) -> torch.memory_format:
        return torch.channels_last if self.channels_last else torch.contiguous_format

    def _set_memory_format(self, *, channels_last: bool) -> None:
        self.channels_last = channels_last
        for weight in self.backbone.parameters():
            if weight.ndim == 4:
                weight.data = weight.data.contiguous(memory_format=self._get_memory_format())

    def _pool_output(self, output: object, batch_size: int) -> Tensor:
        if isinstance(output, Tensor) and output.ndim == 1 and batch_size == 1:
            return output[None]  # A final `squeeze()` also removes the batch axis of a single image.
        if not isinstance(output, Tensor) or output.ndim not in (2, 4):
            actual = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
            raise InputError(
                f"model must return one tensor of shape N x F or N x F x H x W, got {actual} "
                f"in {'training' if self.backbone.training else 'evaluation'} mode."
            )
        if output.ndim == 2:
            return output
        feature_maps = (output.permute(0, 3, 1, 2) if self._has_channels_last_output else output).float()
        if self.pooling_window is None:
            return feature_maps.mean((2, 3))
        if self.pooling_window > min(feature_maps.shape[2:]):
            raise InputError(
                f"pooling_window={self.pooling_window} is larger than the model's feature maps, "
                f"{feature_maps.shape[2]} x {feature_maps.shape[3]}."
            )
        return nn.functional.avg_pool2d(feature_maps, self.pooling_window).flatten(1)


def to_pixels(images: Tensor) -> Tensor:
    """Convert stored images to the input of a `Classifier`.

    Args:
        images: uint8 N x H x W x C images, or float N x D vectors.

    Returns:
        Float N x C x H x W pixels in [0, 1], in channels-last memory format. Vectors are unchanged.

    Examples:
        >>> to_pixels(torch.zeros(2, 8, 8, 3, dtype=torch.uint8)).shape
        torch.Size([2, 3, 8, 8])
    """
    return images if images.ndim == 2 else images.permute(0, 3, 1, 2).float() / 255


def get_input_dtype(shape: Sequence[int]) -> torch.dtype:
    """Return the storage dtype of one input of `shape`: float32 for a vector, uint8 for an image."""
    return torch.float32 if len(shape) == 1 else torch.uint8


def _is_channels_last_output(backbone: nn.Module, inputs: Tensor, output: object) -> bool:
    """Return True if `output`, which is `backbone(inputs)`, holds N x H x W x F feature maps."""
    if not isinstance(output, Tensor) or output.ndim != 4 or inputs.ndim != 4:
        return False
    height, width = inputs.shape[2:]

    def matches_aspect_ratio(row_count: int, column_count: int) -> bool:
        return abs(row_count * width - column_count * height) < max(height, width)

    if not matches_aspect_ratio(*output.shape[1:3]):
        return False
    # Spatial axes scale with the input, and the channel axis does not.
    enlarged = _try_forward(backbone, inputs[:1].repeat(1, 1, 2, 2))
    if isinstance(enlarged, Tensor) and enlarged.ndim == 4 and enlarged.shape[1:] != output.shape[1:]:
        return enlarged.shape[1] != output.shape[1]
    if matches_aspect_ratio(*output.shape[2:]):
        return False
    raise InputError(
        f"The channel axis of the model's output of shape {tuple(output.shape)} is ambiguous. "
        "Set feature_layout to 'channels-first' or 'channels-last'."
    )


@torch.no_grad()
def _try_forward(module: nn.Module, inputs: Tensor) -> object:
    """Return `module(inputs)`, or None if the module rejects the shape or memory format of `inputs`."""
    try:
        return module(inputs)
    except _FORWARD_ERRORS:
        return None


@contextmanager
def _translate_forward_errors(shape: Sequence[int]) -> Iterator[None]:
    """Convert a module's rejection of inputs of `shape` to an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except _FORWARD_ERRORS as error:
        if len(shape) == 1:
            raise InputError(f"model rejects vectors of length {shape[0]}: {error}") from error
        raise InputError(
            f"model rejects images of {shape[0]} x {shape[1]} pixels and {shape[2]} channels. "
            f"Set image_size if it requires another size. Cause: {error}"
        ) from error
