"""Reading the arguments of a learner's methods into content hashes and the inputs of its backend."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from steadylearn.data.labels import Label, Labels
from steadylearn.engine.backend import Backend, NewExamples
from steadylearn.errors import InputError
from steadylearn.examples import Encoded, ExampleId, hash_rows
from steadylearn.input_spec import InputSpec
from steadylearn.inputs import (
    concatenate_chunks,
    convert_to_tensor,
    read_examples,
    read_inputs,
    read_inputs_in_all_shapes,
    read_ordered_labels,
    read_pairs,
)
from steadylearn.networks import get_input_dtype


def encode_examples(
    images: Any,
    labels: Labels | None,
    ids: Labels | None,
    spec: InputSpec,
    backend: Backend,
    build_backend: Callable[[InputSpec], Backend],
    progress: Callable[[int], object],
) -> tuple[NewExamples | None, InputSpec, Backend]:
    """Read all arguments of `learn` without side effects. Stored content is not encoded again.

    Returns the examples, or None if there are none, and the spec and backend to learn them with.
    `build_backend` is called if `backend` is not built, and `progress` with the size of each encoded chunk.
    """
    user_ids = None if ids is None else read_ordered_labels(ids, "id")
    label_list = None if labels is None else read_ordered_labels(labels)
    if label_list is not None:
        _check_id_count(user_ids, len(label_list))
    class_index, is_tracked = backend.class_index.copy(), backend.recipe.track_examples
    class_rows: list[int] = []
    hashes: list[str] = []

    def encode_chunks() -> Iterator[NDArray[Any]]:
        nonlocal backend, spec
        for chunk, chunk_labels, spec in read_examples(images, label_list, spec):  # noqa: B020
            class_rows.extend(class_index.add_labels(chunk_labels))
            backend = backend if backend.is_built else build_backend(spec)
            chunk_hashes = hash_rows(chunk) if is_tracked else []
            hashes.extend(chunk_hashes)
            yield _encode_chunk(chunk, backend, chunk_hashes)
            progress(len(chunk))

    if isinstance(images, Encoded):
        if label_list is None or len(label_list) != len(images):
            raise InputError(f"Got {len(images)} encoded images but {len(label_list or ())} labels.")
        inputs = _validate_encoded(images, backend) if len(images) else None
        hashes, class_rows = images.ids, class_index.add_labels(label_list)
        progress(len(images))
    else:
        inputs = concatenate_chunks(encode_chunks())
    _check_id_count(user_ids, len(class_rows))
    if inputs is None:
        return None, spec, backend
    example_ids = hashes if user_ids is None or not is_tracked else user_ids
    return NewExamples(example_ids, hashes, torch.tensor(class_rows), inputs, class_index), spec, backend


@torch.inference_mode(False)
def encode_images(images: Any, spec: InputSpec, backend: Backend, hashes: list[str] | None = None) -> Tensor:
    """Return the inputs of `backend` for the argument of `predict`. Append their hashes to `hashes`."""
    backend.check_is_built()
    if isinstance(images, Encoded):
        if hashes is not None:
            hashes += images.ids
        return _validate_encoded(images, backend)

    def encode_chunks() -> Iterator[NDArray[Any]]:
        for chunk in read_inputs(images, spec):
            if hashes is not None:
                hashes.extend(hash_rows(chunk))
            yield _encode_chunk(chunk, backend)

    if (inputs := concatenate_chunks(encode_chunks())) is None:
        return torch.empty(0, *backend.input_shape, dtype=get_input_dtype(backend.input_shape))
    return inputs


def hash_images(images: Any, spec: InputSpec) -> list[str]:
    """Return the content hashes of `images` without encoding them."""
    if spec.shape is None:
        raise InputError("The learner has seen no images yet. Call learn first.")
    if isinstance(images, Encoded):
        return images.ids
    return [content_hash for chunk in read_inputs(images, spec) for content_hash in hash_rows(chunk)]


def hash_images_in_all_shapes(images: Any, spec: InputSpec) -> list[tuple[str, ...]]:
    """Return each image's content hash, followed by those that it had before the image size was enlarged."""
    if not spec.former_shapes or isinstance(images, Encoded):
        return list(zip(hash_images(images, spec)))
    chunks = read_inputs_in_all_shapes(images, spec)
    return [hashes for arrays in chunks for hashes in zip(*map(hash_rows, arrays), strict=True)]


def split_labels(images: Any, labels: Labels | None) -> tuple[Any, list[Label]]:
    """Return the inputs and labels of `learn`-like arguments. Reading lazy inputs fills the label list."""
    if labels is not None:
        return images, read_ordered_labels(labels)
    label_list: list[Label] = []

    def iterate_inputs() -> Iterator[Any]:
        for group, group_labels in read_pairs(images):
            label_list.extend(group_labels)
            yield from ((item,) for item in group)

    return iterate_inputs(), label_list


def read_labels_by_id(ids: Labels, labels: Labels) -> dict[ExampleId, Label]:
    """Pair the arguments of `relabel`. The last label of an id takes effect."""
    id_list, label_list = read_ordered_labels(ids, "id"), read_ordered_labels(labels)
    _check_id_count(id_list, len(label_list))
    return dict(zip(id_list, label_list, strict=True))


def _encode_chunk(chunk: NDArray[Any], backend: Backend, hashes: list[str] | None = None) -> NDArray[Any]:
    return (
        chunk if backend.encoder is None else backend.encode_inputs(convert_to_tensor(chunk), hashes).numpy()
    )


def _validate_encoded(encoded: Encoded, backend: Backend) -> Tensor:
    features, shape = encoded.features.detach().cpu(), backend.input_shape
    if features.shape[1:] != shape or features.dtype != get_input_dtype(shape):
        raise InputError(
            f"Encoded.features must have rows of shape {shape} and {get_input_dtype(shape)}, as this "
            f"learner's encode returns, got {tuple(features.shape[1:])} and {features.dtype}."
        )
    if not features.isfinite().all():
        raise InputError("Encoded.features has a value that is NaN or infinite.")
    return features


def _check_id_count(ids: list[ExampleId] | None, label_count: int) -> None:
    if ids is not None and len(ids) != label_count:
        raise InputError(f"Got {label_count} labels but {len(ids)} ids.")
