"""Converting the arguments of `learn` and `predict` to arrays of one shape, without side effects."""

import errno
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import replace
from functools import partial
from itertools import chain, groupby, islice, repeat
from numbers import Number
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from steadylearn.data.images import ImageSequence, list_images
from steadylearn.data.labels import Label, Labels, read_labels
from steadylearn.data.prefetch import map_ahead
from steadylearn.errors import InputError
from steadylearn.filesystem import open_temporary_file
from steadylearn.input_spec import InputSpec, LabeledInputs, adapt_spec, check_color

MAX_EXAMPLES_PER_CALL = 10_000_000
_MAX_IN_MEMORY_BYTES = 256 << 20
_VALUES_PER_CHUNK = 4 << 20
# Small, because a data set may return decoded photos.
_PAIR_CHUNK_SIZE = 16
_USAGE = "learn takes images and labels, or a data set or iterable of (image, label) pairs"


@runtime_checkable
class Indexable(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


Pairs = Iterable[Any] | Indexable


class Examples(NamedTuple):
    """A chunk of converted examples, and the spec that results from reading them."""

    inputs: NDArray[Any]
    labels: list[Label]
    spec: InputSpec


def read_examples(images: Any, labels: Labels | None, spec: InputSpec) -> Iterator[Examples]:
    """Validate and convert the arguments of `learn`, in chunks. Without `labels`, `images` holds pairs."""

    def convert_examples(chunk: tuple[ImageSequence, list[Label], InputSpec]) -> Examples:
        inputs, chunk_labels, chunk_spec = chunk
        if not _is_vector_array(inputs):
            check_color(inputs, chunk_spec)
        return Examples(_convert_inputs(inputs, chunk_spec), chunk_labels, chunk_spec)

    chunks = _split_examples(images, labels, spec)
    return map_ahead(convert_examples, chunks) if spec.has_encoder else map(convert_examples, chunks)


def read_inputs(source: Any, spec: InputSpec) -> Iterator[NDArray[Any]]:
    """Validate and convert the argument of `predict`, in chunks. Labels in `source` are ignored."""
    convert_inputs, chunks = partial(_convert_inputs, spec=spec), _split_inputs(source, spec)
    return map_ahead(convert_inputs, chunks) if spec.has_encoder else map(convert_inputs, chunks)


def read_inputs_in_all_shapes(source: Any, spec: InputSpec) -> Iterator[list[NDArray[Any]]]:
    """Like `read_inputs`, but convert each chunk to `spec.shape` and then to each of `spec.former_shapes`."""
    for chunk in _split_inputs(source, spec):
        yield [_convert_inputs(chunk, spec), *map(partial(spec.convert_images, chunk), spec.former_shapes)]


def read_ordered_labels(labels: Labels, kind: str = "label") -> list[Label]:
    """Like `read_labels`, but reject collections whose order does not correspond to that of the images."""
    if isinstance(labels, set | frozenset | Mapping) or hasattr(labels, "columns"):
        raise InputError(f"{kind}s must be a sequence in the order of images, not a {type(labels).__name__}.")
    return read_labels(labels, kind)


def _split_examples(
    images: Any, labels: Labels | None, spec: InputSpec
) -> Iterator[tuple[ImageSequence, list[Label], InputSpec]]:
    groups = _list_labeled_inputs(images, labels, spec.shape)
    if (first_group := next(groups, None)) is None:
        return
    groups_and_specs: Iterable[tuple[LabeledInputs, InputSpec]]
    if _is_vector_array(first_group.inputs):
        vector_count, length = np.asarray(first_group.inputs).shape
        if spec.shape is None and spec.vector_error:
            raise InputError(
                f"A {vector_count} x {length} array with {vector_count} labels holds vectors, "
                f"but {spec.vector_error}"
            )
        groups_and_specs = zip(chain([first_group], groups), repeat(replace(spec, shape=(length,))))
    else:
        groups_and_specs = adapt_spec(first_group, groups, spec)
    for (inputs, group_labels), group_spec in groups_and_specs:
        for chunk in _slice_chunks(inputs, group_spec):
            yield inputs[chunk], group_labels[chunk], group_spec


def _split_inputs(source: Any, spec: InputSpec) -> Iterator[ImageSequence]:
    assert spec.shape is not None
    has_vectors = len(spec.shape) == 1
    three_is_color = spec.shape[-1] == 3 and not spec.learned_grayscale_arrays
    for group in _read_unlabeled_groups(source, has_vectors=has_vectors):
        group = _materialize_inputs(group)
        inputs = (
            _read_vectors(group, spec.shape[0])
            if has_vectors
            else list_images(group, three_is_color=three_is_color)
        )
        for chunk in _slice_chunks(inputs, spec):
            yield inputs[chunk]


def concatenate_chunks(chunks: Iterable[NDArray[Any]]) -> Tensor | None:
    """Return `chunks` as one tensor, or None if there are none. A large result is file-backed."""
    try:
        array = _spool_chunks(iter(chunks))
        return None if array is None else convert_to_tensor(array)
    except (MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise
        raise InputError(
            "Out of memory while reading the inputs. Pass fewer per call, or set a smaller image_size."
        ) from error


def convert_to_tensor(array: NDArray[Any]) -> Tensor:
    """Return `array` as a tensor. It is copied only if it is read-only or not contiguous."""
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))


def _spool_chunks(chunks: Iterator[NDArray[Any]]) -> NDArray[Any] | None:
    buffered_chunks, byte_count = [], 0
    for chunk in chunks:
        buffered_chunks.append(chunk)
        byte_count += chunk.nbytes
        if byte_count > _MAX_IN_MEMORY_BYTES and len(buffered_chunks) > 1:
            with open_temporary_file() as file:
                file.writelines(np.ascontiguousarray(array).data for array in chain(buffered_chunks, chunks))
                file.flush()
                return np.memmap(file, chunk.dtype, "r+").reshape(-1, *chunk.shape[1:])
    return np.concatenate(buffered_chunks) if len(buffered_chunks) > 1 else next(iter(buffered_chunks), None)


def _slice_chunks(inputs: ImageSequence, spec: InputSpec) -> Iterator[slice]:
    """Split `inputs` so that a converted chunk is small. An array that needs no conversion is one chunk."""
    assert spec.shape is not None
    needs_no_conversion = (
        isinstance(inputs, np.ndarray)
        and inputs.shape[1:] == spec.shape
        and inputs.dtype.type is not np.uint16
        and not (spec.framing or spec.has_encoder)
    )
    chunk_size = len(inputs) if needs_no_conversion else _VALUES_PER_CHUNK // math.prod(spec.shape)
    chunk_size = max(_PAIR_CHUNK_SIZE, chunk_size)
    return (slice(start, start + chunk_size) for start in range(0, len(inputs), chunk_size))


def _convert_inputs(inputs: ImageSequence, spec: InputSpec) -> NDArray[Any]:
    return np.asarray(inputs) if _is_vector_array(inputs) else spec.convert_images(inputs)


def _list_labeled_inputs(
    images: Any, labels: Labels | None, shape: tuple[int, ...] | None
) -> Iterator[LabeledInputs]:
    """Yield non-empty groups of undecoded inputs, each with one label per input."""
    has_vectors = None if shape is None else len(shape) == 1
    vector_length = shape[0] if shape and has_vectors else None
    example_count = 0
    groups = read_pairs(images) if labels is None else [(images, read_ordered_labels(labels))]
    for group, group_labels in groups:
        group, label_count = _materialize_inputs(group), len(group_labels)
        if _is_vector_input(group, label_count) if has_vectors is None else has_vectors:
            inputs: ImageSequence = _read_vectors(group, vector_length)
        else:
            inputs = list_images(group, three_is_color=label_count == 1)
        if len(inputs) != label_count:
            input_kind = "vectors" if _is_vector_array(inputs) else "images"
            raise InputError(f"Got {len(inputs)} {input_kind} but {label_count} labels.")
        if (example_count := example_count + label_count) > MAX_EXAMPLES_PER_CALL:
            raise InputError(f"One call takes up to {MAX_EXAMPLES_PER_CALL:,} examples. Use several calls.")
        if label_count:
            has_vectors = _is_vector_array(inputs)
            vector_length = np.asarray(inputs).shape[1] if has_vectors else None
            yield LabeledInputs(inputs, group_labels)


def read_pairs(pairs: Pairs) -> Iterator[tuple[Any, list[Label]]]:
    """Yield groups of inputs and labels, in order. A pair is one example or, from a DataLoader, a batch."""
    inputs: list[Any] = []
    labels: list[Label] = []
    for index, pair in enumerate(_iterate_items(pairs)):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError(f"{_USAGE}, but item {index} is {_describe_item(pair)}")
        pair_labels = read_labels(pair[1])
        is_single_example = isinstance(pair[1], int | str) or getattr(pair[1], "ndim", None) == 0
        if is_single_example:
            inputs.append(_copy_input(pair[0]))
            labels += pair_labels
        if labels and (len(labels) == _PAIR_CHUNK_SIZE or not is_single_example):
            yield inputs, labels
            inputs, labels = [], []
        if not is_single_example:
            yield _copy_batch(pair[0], pairs), pair_labels
    if labels:
        yield inputs, labels


def _describe_item(item: object) -> str:
    """Describe an invalid item by its types, never by its pixel values."""
    if isinstance(item, Mapping):
        return f"a mapping with the keys {list(item)!r:.80}. Pass (item[IMAGE_KEY], item[LABEL_KEY]) pairs."
    if not isinstance(item, tuple | list):
        return f"of type {type(item).__name__}."
    type_names = ", ".join(type(element).__name__ for element in item[:4])
    advice = " To ignore the other elements, pass (item[:2] for item in data)." if len(item) > 2 else ""
    return f"a {type(item).__name__} of {len(item)} elements ({type_names}).{advice}"


def _read_unlabeled_groups(source: Any, *, has_vectors: bool) -> Iterator[Any]:
    """Yield the inputs of `source` in groups, without the labels that they may be paired with."""

    def strip_label(item: Any) -> Any:
        return item[0] if _has_label(item, has_vectors) else item

    if isinstance(source, DataLoader):
        yield from (_copy_batch(strip_label(item), source) for item in source)
    elif not _is_ordered_collection(source) or (
        isinstance(source, list | tuple) and source and not _has_label(source[0], has_vectors)
    ):
        yield source
    else:
        inputs = (_copy_input(strip_label(item)) for item in _iterate_items(source))
        batch_ndim = 2 if has_vectors else 4
        for is_batch, items in groupby(inputs, lambda item: getattr(item, "ndim", 0) == batch_ndim):
            if is_batch:
                yield from items
            while group := list(islice(items, _PAIR_CHUNK_SIZE)):
                yield group


def _is_ordered_collection(source: Any) -> bool:
    """Return True if `source` has ordered items and is neither one image nor an array."""
    if isinstance(source, str | bytes | bytearray | memoryview | Mapping | Set):
        return False
    return isinstance(source, Iterable | Dataset | Indexable) and not hasattr(source, "__array__")


def _has_label(item: Any, has_vectors: bool) -> bool:
    """Return True if `item` is (input, label), or (input,) from a TensorDataset. Two numbers are a vector."""
    if not isinstance(item, tuple | list) or not item or (has_vectors and np.isscalar(item[0])):
        return False
    # In (image, label, task), the second element is a scalar or a batch of scalars.
    return len(item) <= 2 or (not has_vectors and _is_label_like(item[1]))


def _is_label_like(value: Any) -> bool:
    return isinstance(value, int) or getattr(value, "ndim", None) in (0, 1)


def _iterate_items(pairs: Any) -> Iterable[Any]:
    if not isinstance(pairs, str | bytes | os.PathLike | Mapping | np.ndarray | Tensor):
        if isinstance(pairs, Iterable):
            return pairs
        # `iter` would read until an IndexError, which a Dataset is not required to raise.
        if isinstance(pairs, Indexable):
            return (pairs[index] for index in range(len(pairs)))
    raise InputError(f"{_USAGE}, got {type(pairs).__name__} without labels.")


def _materialize_inputs(inputs: Any) -> Any:
    """Read an iterator into a list, and reject a data frame."""
    if hasattr(inputs, "columns"):
        raise InputError(
            "Columns are matched by position, not by name. Pass an array, such as table[names].to_numpy()."
        )
    return list(map(_copy_input, inputs)) if isinstance(inputs, Iterator) else inputs


def _copy_batch(batch: Any, source: object) -> Any:
    if isinstance(source, DataLoader) and isinstance(batch, list) and getattr(batch[0], "ndim", None) == 1:
        raise InputError("A DataLoader transposes vectors that are lists. Give it arrays or tensors.")
    return _copy_input(batch)


def _copy_input(item: Any) -> Any:
    """Copy `item`, because an iterator may reuse its buffer, seek to the next frame or close the file."""
    if type(item) in (list, tuple):
        return type(item)(map(_copy_input, item))
    if isinstance(item, Tensor):
        return item.detach().clone()
    try:
        return item.copy() if isinstance(item, np.ndarray | Image.Image) else item
    except OSError as error:
        raise InputError(f"Cannot read the image {getattr(item, 'filename', '')}: {error}") from error


def _is_vector_array(inputs: ImageSequence) -> bool:
    return isinstance(inputs, np.ndarray) and inputs.ndim == 2


def _is_vector_input(inputs: Any, label_count: int | None) -> bool:
    if isinstance(inputs, list | tuple):
        return bool(inputs) and (isinstance(inputs[0], Number) or _is_vector_input(inputs[0], None))
    ndim = getattr(inputs, "ndim", None)
    # An H x W array with one label is a grayscale image.
    is_matrix = ndim == 2 and label_count is not None and (label_count > 1 or len(inputs) == 1)
    return (ndim == 1 or is_matrix) and (
        isinstance(inputs, Tensor) or np.asarray(inputs).dtype.kind in "biuf"
    )


def _read_vectors(inputs: Any, expected_length: int | None) -> NDArray[np.float32]:
    def detach_tensor(value: Any) -> Any:
        return value.float().numpy(force=True) if isinstance(value, Tensor) else value

    try:
        rows = list(map(detach_tensor, inputs)) if isinstance(inputs, list | tuple) else detach_tensor(inputs)
        with np.errstate(over="ignore"):
            vectors = np.asarray(rows, np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"This learner takes vectors of numbers, all of one length ({error}).") from error
    if expected_length is not None and vectors.shape == (0,):
        return vectors.reshape(0, expected_length)
    vectors = vectors[None] if vectors.ndim == 1 else vectors
    if vectors.ndim != 2 or vectors.shape[1] == 0 or expected_length not in (None, vectors.shape[1]):
        raise InputError(
            f"Expected vectors of shape N x {expected_length or 'D'}, got shape {vectors.shape}."
        )
    if not (is_finite := np.isfinite(vectors).all(1)).all():
        raise InputError(f"Vector {is_finite.argmin()} has a value that is NaN, infinite or beyond float32.")
    return vectors
