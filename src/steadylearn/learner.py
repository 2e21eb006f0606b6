"""The public learner. It owns the locks and signal handling; the engine does the computation."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from steadylearn.assessment import Assessment, assess_predictions
from steadylearn.checkpoint import Checkpoint, upgrade_state
from steadylearn.concurrency import FairRLock, defer_signals
from steadylearn.data.images import Images
from steadylearn.data.intensity import IntensityWindow
from steadylearn.data.labels import ClassIndex, Label, Labels, read_labels
from steadylearn.encoding import (
    encode_examples,
    encode_images,
    hash_images_in_all_shapes,
    read_labels_by_id,
    split_labels,
)
from steadylearn.engine import (
    Preprocessed,
    Snapshot,
    Trainer,
    diagnostics,
    get_default_predictor,
    list_predictors,
    resolve_device,
)
from steadylearn.engine.assembly import build_backend
from steadylearn.engine.backend import Backend, NewExamples, Scores
from steadylearn.engine.process_state import use_default_modes
from steadylearn.engine.resizing import transfer_state
from steadylearn.errors import DiscardedStepWarning, InputError, make_unknown_name_error
from steadylearn.examples import (
    Classification,
    Encoded,
    Example,
    ExampleId,
    LabelError,
    LearnResult,
    decode_json,
    encode_json,
)
from steadylearn.filesystem import expand_user
from steadylearn.input_spec import InputSpec, make_input_spec
from steadylearn.inputs import Pairs, read_ordered_labels
from steadylearn.journal import JournalRecord
from steadylearn.methods import Method, SnapshotTeacher, make_method
from steadylearn.persistence import FileTracker, SavedLearner, get_spec_state, pop_spec_state
from steadylearn.recipe import get_custom_class_names, resolve_recipe
from steadylearn.tensors import State, copy_module, copy_weights, unwrap_module

__all__ = ["Learner"]

Inputs = Images | Pairs | Encoded

# No call modifies the state tensors with these prefixes in place, so `save` need not copy them.
_IMMUTABLE_STATE_PREFIXES = ("encoder/", "examples/", "anonymous/")


def _ignore_progress(example_count: int) -> None:
    pass


class Learner:
    """An image classifier that learns from a stream in one pass, and adds classes as their labels arrive.

    Any thread may predict or save while another thread learns. Invalid input raises `InputError`
    before the learner changes.

    Args:
        method: A method name such as "er+mkd", or a `Method`. The default is "steady".
        model: A model name, or a module that maps images or vectors to features. The learner trains a
            copy of the module. The default depends on `method`.
        classes: Labels whose classes are active from the start.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        capture: Whether a CUDA device replays steps as CUDA graphs.
        uniform_inputs: Declares that all images have the channels of the first ones. A built-in model
            then stores and processes grayscale arrays with one channel instead of three.
        **settings: Fields of `Recipe`, such as `memory` and `seed`.

    Attributes:
        recipe: The settings, with all defaults resolved.
        device: The device that holds the learner's tensors.
        sources: Optional origins of the examples, such as file paths, by id. They are saved for as long as
            the example is stored.

    Raises:
        InputError: If a setting is unknown or invalid, or `device` is not available.

    Examples:
        >>> red, blue = np.zeros((2, 16, 8, 8, 3), np.uint8)
        >>> red[..., 0] = blue[..., 2] = 255
        >>> learner = Learner(model="linear", device="cpu")
        >>> _ = learner.learn(red, ["red"] * 16)
        >>> _ = learner.learn(blue, ["blue"] * 16)
        >>> learner.predict([blue[0], red[0]])
        ['blue', 'red']
    """

    def __init__(
        self,
        method: str | Method | None = None,
        *,
        model: str | nn.Module | None = None,
        classes: Labels = (),
        device: str | torch.device = "auto",
        capture: bool = False,
        uniform_inputs: bool = False,
        **settings: Any,
    ) -> None:
        self.device = resolve_device(device)
        settings |= {key: value for key, value in (("method", method), ("model", model)) if value is not None}
        self.recipe = resolve_recipe(settings)
        self._capture = capture
        self._custom_class_names = get_custom_class_names(settings)
        self._custom_model = copy_module(unwrap_module(model)) if isinstance(model, nn.Module) else None
        with use_default_modes():
            self._method = (
                deepcopy(method)
                if isinstance(method, Method)
                else make_method(self.recipe.method, self.recipe.options)
            )
        self._input_spec = make_input_spec(
            self.recipe, self._method, self._custom_model, uniform_inputs=uniform_inputs
        )
        class_index = ClassIndex()
        class_index.add_labels(read_labels(classes))
        self._backend = Backend(self.recipe, class_index, self.device, FairRLock())
        self.sources: dict[ExampleId, list[str]] = {}
        self._reported_discard_count = 0
        self._files = FileTracker()
        self._state_number = self._last_change_number = 0
        # A call that modifies the learner holds the writer lock throughout, and the backend's state lock
        # for one batch at a time, so that other threads can read the state between batches.
        self._writer_lock = FairRLock()

    @property
    def classes(self) -> list[Label]:
        """The labels in order of arrival, which is the column order of `predict_proba`."""
        return self._backend.class_index.classes

    @property
    def predictors(self) -> list[str]:
        """The valid values of `using`: "live" if a network is trained, the default, then the others."""
        return list_predictors(self.recipe, self._method)

    @property
    def default_predictor(self) -> str:
        """The predictor that `using=None` selects."""
        return get_default_predictor(self.recipe, self._method)

    @property
    def discarded_steps(self) -> int:
        """The number of optimizer steps that were discarded for a non-finite loss or gradient."""
        return 0 if (trainer := self._backend.trainer) is None else int(trainer.discarded_step_count)

    @property
    def input_shape(self) -> tuple[int, ...] | None:
        """(H, W, C) for images, (D,) for vectors, or None before the first examples."""
        return self._input_spec.shape

    @property
    def example_count(self) -> int:
        """The length of `list_examples`."""
        return self._backend.count_examples()

    @property
    def has_anonymous_examples(self) -> bool:
        """Whether it has examples without ids: from a frozen model's format 1 file, or untracked ones."""
        return self._backend.has_anonymous_examples

    @property
    def trainer(self) -> Trainer | Backend:
        """The networks, averages and memory; only `encoder` if `train_head` is false.

        Raises `InputError` before the first examples.
        """
        self._backend.check_is_built()
        return self._backend.trainer or self._backend

    def learn(
        self,
        images: Inputs,
        labels: Labels | None = None,
        ids: Labels | None = None,
        *,
        wait: bool = True,
        progress: Callable[[int], object] | None = None,
    ) -> LearnResult:
        """Learn labeled examples. An example that is stored under another label is relabeled.

        With a frozen model, learning an example again changes nothing. A network is trained in shuffled
        batches; Ctrl-C takes effect between two of them, and leaves the learner usable.

        Args:
            images: Arrays, tensors, PIL images, paths, encoded bytes, N x D vectors or the result of
                `encode`. Without `labels`, a `Dataset`, `DataLoader` or iterable of (image, label) pairs.
            labels: One integer or string per image.
            ids: One integer or string per image. The default is a hash of the decoded and resized pixels.
                New content under a stored id replaces that example.
            wait: If False, return while a GPU is still computing, and leave warnings to a later call.
            progress: A function that is called after each batch with the number of examples processed.

        Returns:
            The numbers of added, relabeled and unchanged examples, and their ids.

        Raises:
            InputError: If an image, label or id is invalid, or an image would lose its color, detail or
                contrast at the shape and intensity scale of this learner.

        Warns:
            DiscardedStepWarning: If a step had a non-finite loss or gradient.

        Examples:
            >>> learner = Learner(model="linear", device="cpu")
            >>> learner.learn([([1.0, 0.0], "east"), ([0.0, 1.0], "up")], ids=[1, 2]).added
            2
            >>> learner.learn(np.eye(2), ["east", "north"])
            LearnResult(added=0, relabeled=1, unchanged=1, ids=[1, 2])
            >>> learner.classes
            ['east', 'north']
        """
        if progress is not None and not callable(progress):
            raise InputError(f"progress must be callable, such as a progress bar's update, got {progress!r}.")
        with self._lock_writer():
            result, _ = self._process_examples(images, labels, ids, progress=progress or _ignore_progress)
        if wait or self.device.type == "cpu":
            self._warn_about_discarded_steps()
        return result

    def remember(self, images: Inputs, labels: Labels | None = None) -> None:
        """Like `learn`, but without an optimizer step. The replay memory's policy applies.

        Args:
            images: As in `learn`.
            labels: As in `learn`.

        Raises:
            InputError: As in `learn`.
        """
        with self._lock_writer():
            self._process_examples(images, labels, None, train=False)
        self._warn_about_discarded_steps()

    def end_task(self) -> None:
        """Signal a task boundary. Methods that do not need boundaries ignore it."""
        with self._lock_writer(), defer_signals(), self._backend.lock_state():
            if self._backend.trainer is not None:
                self._backend.trainer.end_task()

    def forget(self, images: Inputs | None = None, ids: Labels | None = None) -> int:
        """Delete stored examples. A frozen learner then predicts as if it had never learned them.

        Args:
            images: The examples to delete, by content, whatever their ids. Unknown ones are ignored.
            ids: The examples to delete, by id. Unknown ones are ignored.

        Returns:
            The number of deleted examples.

        Raises:
            InputError: If both arguments are None, either is invalid, or `track_examples` is false.

        Examples:
            >>> learner = Learner(model="linear", device="cpu")
            >>> _ = learner.learn(np.eye(3), ["a", "b", "c"], ids=[1, 2, 3])
            >>> learner.forget(ids=[1, 7]), learner.forget([[0, 0, 1]]), learner.classes
            (1, 1, ['b'])
        """
        if images is None and ids is None:
            raise InputError("forget requires images or ids, got neither.")
        with self._lock_writer():
            id_list = read_labels(() if ids is None else ids, "id")
            hashes_by_image = [] if images is None else hash_images_in_all_shapes(images, self._input_spec)
            former_hashes = [key for hashes in hashes_by_image for key in hashes[1:]]
            hashes = [current_hash for current_hash, *_ in hashes_by_image]
            with self._apply_correction() as backend:
                return backend.forget_examples([*id_list, *former_hashes], hashes)

    def relabel(self, ids: Labels, labels: Labels) -> int:
        """Change the labels of stored examples, without their images.

        Args:
            ids: Ids from `list_examples`.
            labels: One label per id. It may be a new class.

        Returns:
            The number of examples whose label changed.

        Raises:
            InputError: If an id is not stored, a label is invalid, or `track_examples` is false.
        """
        labels_by_id = read_labels_by_id(ids, labels)
        with self._lock_writer(), self._apply_correction() as backend:
            class_index = backend.class_index.copy()
            rows = class_index.add_labels(labels_by_id.values())
            return backend.relabel_examples(dict(zip(labels_by_id, rows, strict=True)), class_index)

    def rename_class(self, old: Label, new: Label) -> None:
        """Change the label of a class. The probabilities do not change.

        Args:
            old: An entry of `classes`.
            new: Its new label.

        Raises:
            InputError: If `old` is not a class, or `new` already is one.
        """
        with self._lock_writer(), self._apply_correction() as backend:
            backend.rename_class(*read_labels([old, new]))

    def merge_classes(self, sources: Labels, target: Label) -> None:
        """Move all examples of some classes into one class.

        Args:
            sources: Entries of `classes`.
            target: The label of the merged class, which may be existing or new.

        Raises:
            InputError: If `sources` is empty, or one of them is not a class.

        Examples:
            >>> learner = Learner(model="linear", device="cpu")
            >>> _ = learner.learn(np.eye(3), ["cat", "dog", "oak"])
            >>> learner.merge_classes(["cat", "dog"], "pet")
            >>> learner.classes
            ['pet', 'oak']
        """
        with self._lock_writer(), self._apply_correction() as backend:
            backend.merge_classes(read_labels(sources), *read_labels([target]))

    def remove_class(self, label: Label) -> int:
        """Delete a class and its stored examples.

        Args:
            label: An entry of `classes`.

        Returns:
            The number of entries that `list_examples` lost.

        Raises:
            InputError: If `label` is not a class.
        """
        with self._lock_writer(), self._apply_correction() as backend:
            return backend.remove_class(*read_labels([label]))

    def list_examples(self) -> list[Example]:
        """Return the ids and labels of a frozen learner in learning order, or else of the replay memory."""
        return self._backend.list_examples()

    def find_examples(self, images: Inputs) -> list[list[ExampleId]]:
        """Look up images by content, without encoding them.

        Args:
            images: As in `predict`.

        Returns:
            For each image, the ids that it is stored under.

        Raises:
            InputError: If an image is invalid, the learner has seen none, or `track_examples` is false.
        """
        hashes_by_image = hash_images_in_all_shapes(images, self._input_spec)
        with self._writer_lock:
            return self._backend.find_ids(hashes_by_image)

    def find_label_errors(self) -> list[LabelError]:
        """Return the stored examples that are predicted as another class, most suspect first.

        A frozen learner scores each example without its own label. A trained network has been fitted to its
        examples, so it finds fewer errors.
        """
        return self._backend.find_label_errors(self.default_predictor)

    def predict(self, images: Inputs | Preprocessed, *, using: str | None = None) -> list[Label]:
        """Return the most probable label of each image.

        Args:
            images: Any input of `learn`, with or without labels, or the result of `preprocess`.
            using: An entry of `predictors`. The default is `default_predictor`.

        Returns:
            The labels, as they were passed to `learn`.

        Raises:
            InputError: If an image or `using` is invalid, or the learner has no examples.

        Examples:
            >>> learner = Learner(model="linear", device="cpu")
            >>> _ = learner.learn(np.eye(2), ["east", "north"])
            >>> learner.predict([[0.1, 0.9]])
            ['north']
        """
        class_index, logits, _ = self._compute_scores(images, using)
        classes = class_index.classes
        return [classes[index] for index in logits.argmax(1).tolist()] if len(logits) else []

    def predict_proba(
        self, images: Inputs | Preprocessed, *, using: str | None = None
    ) -> NDArray[np.float32]:
        """Return class probabilities.

        Args:
            images: As in `predict`.
            using: As in `predict`.

        Returns:
            An array with one row per image and one column per entry of `classes`.

        Raises:
            InputError: As in `predict`.
        """
        return self.logits(images, using=using).softmax(1).numpy(force=True)

    def classify(self, images: Inputs | Preprocessed, *, using: str | None = None) -> Classification:
        """Return `classes`, `predict_proba` and `novelty_score` from one state and one pass of the model.

        Args:
            images: As in `predict`.
            using: As in `predict`.

        Returns:
            Results that match each other even if another thread is changing the classes.

        Raises:
            InputError: As in `predict`.
        """
        class_index, logits, novelty = self._compute_scores(images, using, novelty=True)
        assert novelty is not None
        return Classification(
            class_index.classes, logits.softmax(1).numpy(force=True), novelty.numpy(force=True)
        )

    def novelty_score(self, images: Inputs | Preprocessed) -> NDArray[np.float32]:
        """Score how unlike the learned classes each image is.

        Args:
            images: As in `predict`.

        Returns:
            One score per image; higher is more novel. A trained network returns its negated largest logit.

        Raises:
            InputError: As in `predict`.
        """
        return self.classify(images).novelty_scores

    def get_novelty_threshold(self, rate: float, images: Inputs | Preprocessed | None = None) -> float:
        """Return the novelty score that a fraction `rate` of new images of known classes exceed.

        Args:
            rate: At least 0 and less than 1.
            images: Images of known classes that were not learned. By default, a frozen learner
                cross-validates its stored examples.

        Returns:
            The threshold, which is infinite if there are too few examples to estimate it.

        Raises:
            InputError: If `rate` is out of range, or `images` is None and the learner has a trained network
                or examples without ids.
        """
        if not 0 <= rate < 1:
            raise InputError(f"rate must be at least 0 and less than 1, got {rate}.")
        if images is None:
            return self._backend.get_novelty_threshold(self.default_predictor, rate)
        # A new score exceeds the k-th largest of n scores with probability k / (n + 1).
        scores = np.sort(self.novelty_score(images))
        rank = int(rate * (len(scores) + 1))
        return float(scores[-rank]) if rank else np.inf

    def evaluate(
        self, images: Inputs, labels: Labels | None = None, *, using: str | None = None
    ) -> Assessment:
        """Compare the predictions with known labels. The learner does not change.

        Args:
            images: As in `learn`.
            labels: As in `learn`. A label that is not a class counts as a wrong prediction.
            using: As in `predict`.

        Returns:
            The accuracy, recall per class, most frequent confusions and calibration error.

        Raises:
            InputError: As in `predict`, or if the numbers of images and labels differ.

        Examples:
            >>> learner = Learner(model="linear", device="cpu")
            >>> _ = learner.learn(np.eye(2), ["east", "north"])
            >>> learner.evaluate([([0.9, 0.1], "east"), ([0.8, 0.2], "north")]).accuracy
            0.5
        """
        inputs, label_list = split_labels(images, labels)
        class_index, logits, _ = self._compute_scores(inputs, using)
        if len(logits) != len(label_list):
            raise InputError(f"Got {len(logits)} images but {len(label_list)} labels.")
        return assess_predictions(logits.softmax(1).numpy(force=True), class_index.classes, label_list)

    def logits(self, images: Inputs | Preprocessed, *, using: str | None = None) -> Tensor:
        """Return the logits whose softmax is `predict_proba`.

        Args:
            images: As in `predict`.
            using: As in `predict`.

        Returns:
            A tensor on `device`, with one row per image and one column per entry of `classes`.

        Raises:
            InputError: As in `predict`.
        """
        return self._compute_scores(images, using).logits

    def features(self, images: Inputs | Preprocessed, *, using: str | None = None) -> Tensor:
        """Return the inputs of the classification head.

        Args:
            images: As in `predict`.
            using: As in `predict`.

        Returns:
            An N x F tensor on `device`.

        Raises:
            InputError: As in `predict`.
        """
        predictor, inputs = self._resolve_predictor(using), self._read_inputs(images)
        return self._backend.compute_features(predictor, inputs)

    def preprocess(self, images: Inputs) -> Preprocessed:
        """Decode, resize and standardize images once, for repeated prediction.

        Args:
            images: As in `predict`.

        Returns:
            A batch on `device` that `predict`, `predict_proba`, `logits` and `features` accept.

        Raises:
            InputError: If an image is invalid, or the learner has seen no examples.
        """
        return self._backend.preprocess_inputs(encode_images(images, self._input_spec, self._backend))

    def encode(self, images: Inputs) -> Encoded:
        """Decode and hash images, and apply a frozen model. This changes nothing and waits for no thread.

        Args:
            images: As in `predict`.

        Returns:
            A batch that this learner's methods, including `learn` and `forget`, accept as `images`.

        Raises:
            InputError: If an image is invalid, or the learner has seen no examples.
        """
        hashes: list[str] = []
        features = encode_images(images, self._input_spec, self._backend, hashes)
        # Unconverted inputs would otherwise alias the caller's array.
        return Encoded(hashes, features if self.recipe.frozen else features.clone())

    def state_dict(self, device: str | torch.device | None = None) -> State:
        """Return a copy of the learned state, without the settings.

        Args:
            device: The device of the copies. By default each stays on the device of its original.

        Returns:
            A flat dictionary of tensors. It includes the stored images or features.
        """
        return self._read_state(device)

    @torch.inference_mode(False)
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore the state of a learner with the same settings. On failure nothing changes.

        Args:
            state: A result of `state_dict`.

        Raises:
            InputError: If `state` does not match this learner's model or settings.

        Examples:
            >>> learner = Learner(model="linear", device="cpu")
            >>> initial_state = learner.state_dict()
            >>> _ = learner.learn(np.eye(2), ["east", "north"])
            >>> learner.load_state_dict(initial_state)
            >>> learner.classes
            []
        """
        try:
            state = upgrade_state(state, self.recipe, self._method)
            class_index = ClassIndex(decode_json(state.pop("classes")))
            sources = dict(decode_json(state.pop("sources"))) if "sources" in state else {}
            spec = pop_spec_state(self._input_spec, state)
            backend = Backend(self.recipe, class_index, self.device, self._backend.lock)
            if spec.shape is not None:
                backend = self._build_backend(backend, spec, restoring=True)
                with use_default_modes():
                    backend.load_state_dict(state)
        except (KeyError, IndexError, ValueError, RuntimeError) as error:
            raise InputError(f"The state does not fit this learner's model or settings: {error}") from error
        with self._lock_writer(), defer_signals(), backend.lock:
            self._input_spec, self._backend, self.sources = spec, backend, sources
            self._reported_discard_count = self.discarded_steps

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Atomically write the settings and the state to one safetensors file.

        The file contains the stored images or features, so a new file is accessible only to
        its owner. An existing file keeps its permissions.

        Args:
            path: The file to write. Missing parent directories are created.
            overwrite: Whether to replace the file even if another writer has modified it.

        Raises:
            ConflictError: If `path` was modified after this learner last loaded or saved it.
            InputError: If `path` is a directory.
            OSError: If the write fails. The previous file is then unchanged.

        Examples:
            >>> import tempfile
            >>> learner = Learner(model="linear", device="cpu")
            >>> _ = learner.learn(np.eye(2), ["east", "north"])
            >>> with tempfile.TemporaryDirectory() as directory:
            ...     learner.save(f"{directory}/learner.safetensors")
            ...     Learner.load(f"{directory}/learner.safetensors", device="cpu").classes
            ['east', 'north']
        """
        state_number, state = self._state_number, self._read_state("cpu", _IMMUTABLE_STATE_PREFIXES)
        checkpoint = Checkpoint(self.recipe.model_dump(mode="json"), self._custom_class_names, state)
        self._files.write_checkpoint(path, checkpoint, state_number, overwrite=overwrite)

    def learn_and_save(
        self, path: str | os.PathLike[str], images: Inputs, labels: Labels, ids: Labels | None = None
    ) -> LearnResult:
        """Call `learn`, and make the result durable.

        If a frozen learner is unchanged since it loaded or saved `path`, only the new examples are written,
        to `path.journal`. `load` applies that file, and `save` deletes it.

        Args:
            path: As in `save`.
            images: As in `learn`, but without labels.
            labels: As in `learn`.
            ids: As in `learn`.

        Returns:
            The result of `learn`.

        Raises:
            ConflictError: As in `save`. The learner has then learned the examples, but not saved them.
            InputError: As in `learn`.
        """
        label_list, is_saved = read_ordered_labels(labels), False
        with self._lock_writer() as (old_numbers, new_number):
            old_spec, old_version = self._input_spec, self._backend.version
            result, examples = self._process_examples(images, label_list, ids)
            # A record cannot hold a change to the spec, such as a newly inferred intensity window.
            if self.recipe.frozen and examples is not None and result.ids and self._input_spec == old_spec:
                record = JournalRecord(
                    [*examples.ids], [*examples.hashes], label_list, examples.inputs.numpy()
                )
                has_changes = self._backend.version is not old_version
                is_saved = self._files.append_record(
                    path, record if has_changes else None, old_numbers, new_number
                )
        if not is_saved:
            self.save(path)
        self._warn_about_discarded_steps()
        return result

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        model: nn.Module | None = None,
        method: Method | None = None,
        device: str | torch.device = "auto",
        capture: bool = False,
    ) -> Self:
        """Open a file that `save` wrote, in this or an earlier release.

        Args:
            path: The saved learner.
            model: Required if the learner was created with a module. Its weights are not used.
            method: Required if the learner was created with a `Method`. It must have the same options.
            device: As in `Learner`.
            capture: As in `Learner`.

        Returns:
            A learner that continues from the saved state.

        Raises:
            InputError: If the file is corrupt or has a newer format, or `model` or `method` is missing
                or does not match it.
            OSError: If the file cannot be read.
        """
        path = expand_user(path)
        saved = SavedLearner.read(path)
        learner = cls(device=device, capture=capture, **saved.get_settings(path, model, method))
        learner.load_state_dict(saved.checkpoint.state)
        for record in saved.records:
            encoded = Encoded(record.content_hashes, torch.from_numpy(record.features))
            learner.learn(encoded, record.labels, record.ids)
        learner._files.record_load(path, saved, learner._state_number)
        return learner

    def export(
        self, path: str | os.PathLike[str], *, using: str | None = None, reject: float | None = None
    ) -> None:
        """Write one predictor as ONNX, with its preprocessing and classes but no training images.

        Args:
            path: The file to write. It must end in `.onnx`.
            using: As in `predict`.
            reject: A `rate` of `get_novelty_threshold`. The outputs "labels" and "probabilities" are then
                followed by "novelty" and "is_unknown".

        Raises:
            InputError: If `path`, `using` or `reject` is invalid, onnx or onnxscript is not installed, or
                PyTorch cannot export the model.
        """
        from steadylearn.export import PredictorModule, write_onnx

        predictor = self._resolve_predictor(using)
        with self._backend.lock_state():
            self._backend.check_is_built()
            spec, parts = self._input_spec, self._backend.get_predictor_parts(predictor)
            threshold = None if reject is None else self._backend.get_novelty_threshold(predictor, reject)
            assert spec.shape is not None
            module = PredictorModule(parts, spec.shape, threshold)
        with use_default_modes():
            write_onnx(module, spec.framing, expand_user(path))

    # The members below serve experiments, evaluation and contracts.

    @property
    def network_input_shape(self) -> tuple[int, ...]:
        """The shape of one input of the trained network: `input_shape`, or (F,) with a frozen model."""
        return self._backend.input_shape

    @property
    def preprocessing_key(self) -> object:
        """A value that changes whenever earlier results of `encode` and `preprocess` become outdated."""
        return self._input_spec.shape, self._input_spec.decoding

    @property
    def memory_sample_count(self) -> int:
        """The number of samples in the replay memory."""
        return 0 if self._backend.trainer is None else len(self._backend.trainer.memory)

    @property
    def captured_batch_count(self) -> int:
        """The number of batches that were replayed as a CUDA graph."""
        return 0 if self._backend.trainer is None else self._backend.trainer.graphs.replay_count

    @property
    def averaged_step_count(self) -> float:
        """The number of optimizer steps in the weight averages, or 0 if there are no averages."""
        averages = {} if self._backend.trainer is None else self._backend.trainer.averages
        return next((average.steps for average in averages.values()), 0)

    @property
    def is_capturable(self) -> bool:
        """Whether the method declares that its steps can be captured as CUDA graphs."""
        return self._method.capturable

    def overlap_predictions(self) -> AbstractContextManager[None]:
        """Return a context whose predictions run on a CUDA stream that training does not wait for."""
        trainer = self._backend.trainer
        return nullcontext() if trainer is None else trainer.predictors.overlap_inference()

    def get_memory_labels(self) -> Tensor:
        """Return the class index of each sample in the replay memory."""
        return self._backend.get_trainer().memory.read_labels()

    def read_memory_inputs(self, indices: Tensor) -> Tensor:
        """Return the stored inputs at `indices`, in the order of `get_memory_labels`."""
        return self._backend.get_trainer().memory.read_samples(indices)["images"]

    def create_live_snapshot(self) -> Snapshot:
        """Return an fp32 inference copy of the live network."""
        return Snapshot(self._backend.get_trainer().network, "fp32")

    def copy_live_weights(self, source: "Learner") -> None:
        """Overwrite the live network's weights with those of `source`."""
        copy_weights(self._backend.get_trainer().network, source._backend.get_trainer().network)

    def set_intensity_window(self, window: IntensityWindow | None) -> None:
        """Read 16-bit images as in a data set whose images were decoded to 8 bits with `window`."""
        self._input_spec = self._input_spec.with_intensity_window(window)

    def set_teacher(self, teacher: "Learner") -> None:
        """Make the live network of `teacher` the teacher of the "snapshot" add-on."""
        method = self._backend.get_trainer().method
        if not isinstance(method, SnapshotTeacher):
            raise InputError(
                f"set_teacher requires a method that ends in '+snapshot', got {self.recipe.method!r}."
            )
        method.set_teachers([teacher._backend.get_trainer().network])

    def measure_footprint(self) -> dict[str, int]:
        """Return the parameter count, and the bytes of one model, all models, stored inputs and logits."""
        return self._backend.measure_footprint()

    def find_capture_violation(self) -> str | None:
        """Train on two random batches, and return why the step cannot be captured, or None if it can.

        The learner must have at least five classes and a filled memory. Call this on a deep copy.
        """
        return diagnostics.find_capture_violation(self._backend.get_trainer())

    # Training must also work inside a caller's `no_grad` or `inference_mode` block.
    @torch.inference_mode(False)
    @torch.enable_grad()
    def _process_examples(
        self,
        images: Inputs,
        labels: Labels | None,
        ids: Labels | None,
        *,
        train: bool = True,
        progress: Callable[[int], object] = _ignore_progress,
    ) -> tuple[LearnResult, NewExamples | None]:
        """Read all examples, then add them and train on them. The caller must hold the writer lock."""
        build = partial(self._build_backend, self._backend, restoring=False)
        encoding_progress = _ignore_progress if self.recipe.train_head else progress
        examples, spec, backend = encode_examples(
            images, labels, ids, self._input_spec, self._backend, build, encoding_progress
        )
        if examples is None:
            return LearnResult(0, 0, 0, []), None
        if spec.former_shapes != self._input_spec.former_shapes:
            backend = self._build_backend(self._backend, spec, restoring=True)
            transfer_state(self._backend, backend, train=train)
        with defer_signals():
            result, batches = backend.add_examples(examples)
            with backend.lock:
                self._input_spec, self._backend = spec, backend
                self._move_sources(examples.hashes, result.ids)
        if backend.trainer is not None:
            skipped_count = len(examples.labels) - sum(map(len, batches))
            for indices in batches:
                with defer_signals(), backend.lock_state():
                    backend.trainer.train_batch(
                        examples.inputs[indices], examples.labels[indices], train=train
                    )
                progress(len(indices) + skipped_count)
                skipped_count = 0
            if skipped_count:
                progress(skipped_count)
        return result, examples

    def _build_backend(self, empty: Backend, spec: InputSpec, *, restoring: bool) -> Backend:
        assert spec.shape is not None
        return build_backend(
            empty, self._method, self._custom_model, spec.shape, capture=self._capture, restoring=restoring
        )

    def _read_inputs(self, images: Inputs | Preprocessed) -> Tensor | Preprocessed:
        backend = self._backend  # Read before the spec, which is assigned first.
        return (
            images if isinstance(images, Preprocessed) else encode_images(images, self._input_spec, backend)
        )

    def _compute_scores(
        self, images: Inputs | Preprocessed, using: str | None, *, novelty: bool = False
    ) -> Scores:
        predictor, inputs = self._resolve_predictor(using), self._read_inputs(images)
        return self._backend.compute_scores(predictor, inputs, novelty=novelty)

    def _read_state(self, device: str | torch.device | None, shared_prefixes: tuple[str, ...] = ()) -> State:
        """Return the state on `device`. Tensors under `shared_prefixes` are not copied if they are there."""
        with self._backend.lock_state():
            backend = self._backend
            state = get_spec_state(self._input_spec) | backend.state_dict()
            state["classes"] = encode_json(backend.class_index.row_labels)
            if sources := self._get_stored_sources():
                state["sources"] = encode_json(list(sources.items()))
            return {
                name: tensor.detach().to(device, copy=not name.startswith(shared_prefixes))
                for name, tensor in state.items()
            }

    def _move_sources(self, hashes: Sequence[str], ids: Sequence[ExampleId]) -> None:
        """Keep the sources of examples whose default id was replaced by a user's."""
        for content_hash, example_id in zip(hashes, ids, strict=True):
            if example_id != content_hash and content_hash in self.sources:
                self.sources[example_id] = self.sources.get(example_id, []) + self.sources.pop(content_hash)

    def _get_stored_sources(self) -> dict[ExampleId, list[str]]:
        sources = self.sources.copy()
        return {key: sources[key] for key in self._backend.list_ids() if key in sources} if sources else {}

    @contextmanager
    def _lock_writer(self) -> Iterator[tuple[range, int]]:
        """Hold the writer lock. Yield all numbers of the state before the block, and the number after it."""
        if self._writer_lock.depth:
            raise InputError(
                "A learner cannot be modified from inside its own call to learn. Split the call."
            )
        with self._writer_lock:
            old_number, old_spec, old_version = self._state_number, self._input_spec, self._backend.version
            self._state_number += 1
            try:
                yield range(self._last_change_number, old_number + 1), old_number + 2
            finally:
                if self._backend.version is not old_version or self._input_spec != old_spec:
                    self._last_change_number = old_number + 2
                self._state_number = old_number + 2

    @contextmanager
    def _apply_correction(self) -> Iterator[Backend]:
        """Yield the backend with signals deferred, then drop the sources of the deleted examples."""
        with defer_signals(), use_default_modes():
            yield self._backend
            self.sources = self._get_stored_sources()

    def _resolve_predictor(self, using: str | None) -> str:
        predictor = self.default_predictor if using is None else using.lower()
        if predictor not in self.predictors:
            raise make_unknown_name_error("predictor", predictor, self.predictors)
        return predictor

    def _warn_about_discarded_steps(self) -> None:
        total_count = self.discarded_steps
        new_count, self._reported_discard_count = total_count - self._reported_discard_count, total_count
        if new_count:
            warnings.warn(
                f"Discarded {new_count} optimizer steps ({total_count} so far) with a non-finite loss or "
                "gradient, and did not add their images to the memory. "
                f"Try a learning_rate below {self.recipe.learning_rate:g}.",
                DiscardedStepWarning,
                stacklevel=3,
            )
