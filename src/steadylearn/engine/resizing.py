"""Moving the state of a globally pooled network to a backend with a larger image size."""

import torch

from steadylearn.data.images import stack_images
from steadylearn.engine.backend import Backend
from steadylearn.errors import InputError
from steadylearn.examples import decode_json, encode_json, hash_rows
from steadylearn.tensors import State, extract_state

_IMAGE_KEYS = ("memory/fields/images", "best/images")
_IDS_KEY = "memory/ids"
_MAX_REPLAYED_BATCH_COUNT = 32


def transfer_state(source: Backend, target: Backend, *, train: bool) -> None:
    """Load the state of `source` into the new backend `target`, with the stored images at its size.

    With `train`, `target` then learns its memory once, because its features depend on the image scale.
    """
    height, width, channel_count = target.input_shape
    with source.lock_state():
        state = _resize_images(source.state_dict(), (height, width, channel_count))
        try:
            target.load_state_dict(state)
        except (ValueError, RuntimeError) as error:
            raise InputError(
                f"The image size cannot grow to {height} x {width} ({error}). "
                "Create a learner with an image_size."
            ) from error
    if train and len(target.get_trainer().memory):
        _replay_memory(target, extract_state("memory", state))


def _resize_images(state: State, shape: tuple[int, int, int]) -> State:
    """Stretch the stored images to `shape`. The former content hash of each image becomes one of its ids."""
    state = dict(state)
    new_hashes: dict[str, str] = {}
    for key in filter(state.__contains__, _IMAGE_KEYS):
        images = state[key].numpy(force=True)
        resized_images = stack_images(images, shape)
        new_hashes.update(zip(hash_rows(images), hash_rows(resized_images), strict=True))
        state[key] = torch.from_numpy(resized_images)
    user_ids = decode_json(state[_IDS_KEY]) if _IDS_KEY in state else []
    state[_IDS_KEY] = encode_json([*new_hashes.items(), *((key, new_hashes[old]) for key, old in user_ids)])
    return state


def _replay_memory(backend: Backend, memory_state: State) -> None:
    trainer, recipe = backend.get_trainer(), backend.recipe
    images, labels = memory_state["fields/images"], memory_state["fields/labels"].cpu()
    boundary_state = trainer.boundaries.state_dict()
    indices = torch.randperm(len(labels), generator=torch.Generator().manual_seed(recipe.seed))
    for batch_indices in indices.split(recipe.batch_size)[:_MAX_REPLAYED_BATCH_COUNT]:
        with backend.lock_state():
            trainer.train_batch(images[batch_indices], labels[batch_indices])
    # These batches are not part of the stream.
    trainer.memory.load_state_dict(memory_state)
    trainer.boundaries.load_state_dict(boundary_state)
