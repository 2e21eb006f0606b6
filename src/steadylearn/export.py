"""ONNX export of one predictor, with its resizing, standardization and class labels."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from steadylearn.data.framing import Framing
from steadylearn.data.labels import Label
from steadylearn.engine.backend import PredictorParts, select_class_columns
from steadylearn.engine.feature_head import FeatureHead
from steadylearn.errors import InputError
from steadylearn.filesystem import write_atomically
from steadylearn.networks import Classifier, get_input_dtype, to_pixels
from steadylearn.tensors import make_frozen_copy

OPSET = 18
# An ONNX file is a protocol buffer, whose size limit is 2 GiB.
_MAX_WEIGHT_BYTES = 2_000_000_000
_STRETCH = Framing(1.0, "bilinear", "squash")


class PredictorModule(nn.Module):
    """An fp32 CPU copy of one predictor. It maps inputs of `input_shape` to class probabilities.

    With a `novelty_threshold`, it also returns the novelty scores, and whether they exceed the threshold.
    """

    def __init__(
        self, parts: PredictorParts, input_shape: tuple[int, ...], novelty_threshold: float | None
    ) -> None:
        super().__init__()
        self.input_shape = input_shape
        self.class_index = parts.class_index
        self.novelty_threshold = novelty_threshold
        self.encoder = None if parts.encoder is None else make_frozen_copy(parts.encoder)
        self.networks = nn.ModuleList(map(make_frozen_copy, parts.networks))
        self.head = None if parts.head is None else make_frozen_copy(parts.head)
        self.cpu().eval()

    @property
    def output_names(self) -> list[str]:
        return ["probabilities", *([] if self.novelty_threshold is None else ["novelty", "is_unknown"])]

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        features = to_pixels(inputs)
        if self.encoder is not None:
            features = self.encoder.outputs(features).features
        if outputs := [cast(Classifier, network).outputs(features) for network in self.networks]:
            features = torch.stack([output.features for output in outputs]).mean(0)
        if self.head is None:
            logits = torch.stack([output.logits for output in outputs]).mean(0)
        else:
            logits = self.head(features)
        probabilities = select_class_columns(logits, self.class_index).softmax(1)
        if self.novelty_threshold is None:
            return (probabilities,)
        novelty = cast(FeatureHead, self.head).compute_novelty(features)
        return probabilities, novelty, novelty > self.novelty_threshold


def write_onnx(module: PredictorModule, framing: Framing | None, path: Path) -> None:
    """Atomically write `module` to `path`, preceded by the resizing of `framing` if it takes images."""
    if path.suffix.lower() != ".onnx":
        raise InputError(f"The export path must end in .onnx, got {path}.")
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise InputError(
            "Export requires onnx and onnxscript. Install them with: pip install onnx onnxscript"
        )
    if (byte_count := sum(tensor.nbytes for tensor in module.state_dict().values())) > _MAX_WEIGHT_BYTES:
        raise InputError(f"This predictor has {byte_count / 1e9:.1f} GB of weights; the ONNX limit is 2 GB.")
    import onnx

    takes_images = len(module.input_shape) == 3
    model = _trace_module(module, "resized" if takes_images else "vectors")
    if takes_images:
        resize_graph = onnx.compose.add_prefix_graph(
            onnx.parser.parse_graph(format_resize_graph(module.input_shape, framing)),
            "resize/",
            rename_inputs=False,
            rename_outputs=False,
        )
        model.graph.CopyFrom(
            onnx.compose.merge_graphs(resize_graph, model.graph, [("resized", "resized")], name="steadylearn")
        )
    classes = module.class_index.classes
    _add_label_output(model.graph, classes)
    onnx.helper.set_model_props(model, {"classes": json.dumps(classes)})
    onnx.checker.check_model(model)
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(model.SerializeToString())


def format_resize_graph(shape: tuple[int, ...], framing: Framing | None) -> str:
    """Return `fit_image` in ONNX text syntax: from uint8 `images` of any size to `resized` of `shape`.

    A three-channel graph also accepts one-channel images.
    """
    height, width, channel_count = shape
    framing = framing or _STRETCH
    mode = "cubic" if framing.interpolation == "bicubic" else "linear"
    # Like Pillow 13, the graph resizes one axis at a time, and rounds and clips between the passes. The
    # vertical pass comes first if the height shrinks by more than twice as many pixels as the width.
    attributes = f'mode="{mode}", antialias=1, cubic_coeff_a=-0.5, exclude_outside=1'
    input_channels = "channels" if channel_count == 3 else 1
    fill = ", ".join(map(str, framing.fill[:channel_count]))
    # Pad gets all four axes, because ONNX Runtime's transpose optimizer mishandles its `axes` input.
    return f"""
        resize (uint8[N, height, width, {input_channels}] images)
        => (uint8[N, {height}, {width}, {channel_count}] resized)
        <int64[2] output_size = {{{height}, {width}}}, int64[2] spatial_axes = {{2, 3}},
        int64[2] no_padding = {{0, 0}}, int64 zero = {{0}}, int64 two = {{2}}, float half = {{0.5}},
        float min_level = {{0}}, float max_level = {{255}},
        float[{channel_count}, 1, 1] fill = {{{fill}}}>
        {{
            pixels = Cast<to=1>(images)
            planes = Transpose<perm=[0, 3, 1, 2]>(pixels)
            leading_shape = Shape<end=2>(planes)
            input_size = Shape<start=2>(planes)
            {_format_scaled_size(framing, (width, height))}
            input_height, input_width = Split<num_outputs=2>(input_size)
            scaled_height, scaled_width = Split<num_outputs=2>(scaled_size)
            height_reduction = Sub(input_height, scaled_height)
            width_reduction = Sub(input_width, scaled_width)
            doubled_width_reduction = Mul(width_reduction, two)
            threshold = Max(doubled_width_reduction, zero)
            is_vertical_first = Greater(height_reduction, threshold)
            first_height = Where(is_vertical_first, scaled_height, input_height)
            first_width = Where(is_vertical_first, input_width, scaled_width)
            first_shape = Concat<axis=0>(leading_shape, first_height, first_width)
            scaled_shape = Concat<axis=0>(leading_shape, scaled_size)
            first_pass = Resize<{attributes}>(planes, , , first_shape)
            first_rounded = Round(first_pass)
            first_levels = Clip(first_rounded, min_level, max_level)
            second_pass = Resize<{attributes}>(first_levels, , , scaled_shape)
            second_rounded = Round(second_pass)
            levels = Clip(second_rounded, min_level, max_level)

            size_difference = Sub(scaled_size, output_size)
            excess = Max(size_difference, zero)
            excess_float = Cast<to=1>(excess)
            margin = Mul(excess_float, half)
            margin_rounded = Round(margin)
            starts = Cast<to=7>(margin_rounded)
            ends = Add(starts, output_size)
            cropped = Slice(levels, starts, ends, spatial_axes)

            padding = Sub(excess, size_difference)
            leading_padding = Div(padding, two)
            trailing_padding = Sub(padding, leading_padding)
            pads = Concat<axis=0>(no_padding, leading_padding, no_padding, trailing_padding)
            relative_to_fill = Sub(cropped, fill)
            padded = Pad(relative_to_fill, pads)
            filled = Add(padded, fill)
            interleaved = Transpose<perm=[0, 2, 3, 1]>(filled)
            resized = Cast<to=2>(interleaved)
        }}
    """


def _format_scaled_size(framing: Framing, output_size: tuple[int, int]) -> str:
    """Return the ONNX nodes that compute `scaled_size`, the size before cropping, from `input_size`."""
    width, height = framing.compute_scale_size(output_size)
    if framing.crop_mode == "squash":
        return f"scaled_size = Constant<value_ints=[{height}, {width}]>()"
    if framing.crop_mode == "center" and width == height:
        return f"""
            side = Constant<value_int={width}>()
            shorter_side = ReduceMin(input_size)
            numerator = Mul(input_size, side)
            scaled_size = Div(numerator, shorter_side)
        """
    # In float64, like `Framing`, so that both round a tie in the same direction.
    return f"""
        target_size = Constant<value=double[2] {{{height}, {width}}}>()
        input_size_double = Cast<to=11>(input_size)
        ratios = Div(input_size_double, target_size)
        ratio = {"ReduceMax" if framing.crop_mode == "border" else "ReduceMin"}(ratios)
        exact_size = Div(input_size_double, ratio)
        rounded_size = Round(exact_size)
        integer_size = Cast<to=7>(rounded_size)
        one = Constant<value_int=1>()
        scaled_size = Max(integer_size, one)
    """


def _trace_module(module: PredictorModule, input_name: str) -> Any:
    example = torch.zeros(2, *module.input_shape, dtype=get_input_dtype(module.input_shape))
    try:
        with _suppress_exporter_output():
            program = torch.onnx.export(
                module,
                (example,),
                input_names=[input_name],
                output_names=module.output_names,
                dynamic_shapes=({0: "N"},),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"PyTorch cannot export this model: {reason}") from error
    assert program is not None
    model = program.model_proto
    graph = model.graph
    # The exporter's metadata contains stack traces with local file paths.
    for proto in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        del proto.metadata_props[:]
    return model


def _add_label_output(graph: Any, classes: list[Label]) -> None:
    from onnx import helper, numpy_helper

    fits_int64 = all(isinstance(label, int) and abs(label) < 2**63 for label in classes)
    labels = np.array(classes, np.int64) if fits_int64 else np.array(list(map(str, classes)), object)
    graph.initializer.append(numpy_helper.from_array(labels, "labels/classes"))
    graph.node.append(helper.make_node("ArgMax", ["probabilities"], ["labels/indices"], axis=1, keepdims=0))
    graph.node.append(helper.make_node("Gather", ["labels/classes", "labels/indices"], ["labels"]))
    graph.output.insert(0, helper.make_tensor_value_info("labels", graph.initializer[-1].data_type, ["N"]))


@contextmanager
def _suppress_exporter_output() -> Iterator[None]:
    """Suppress the exporter's warnings and log messages, which concern only its internals."""
    logger = logging.getLogger("torch.onnx")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(previous_level)
