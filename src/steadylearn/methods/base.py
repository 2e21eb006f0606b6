"""The base classes of methods, and the objects that they exchange with the engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from pydantic import Field
from torch import Tensor, nn

from steadylearn.augment import Pipeline, apply_pipeline
from steadylearn.errors import InputError
from steadylearn.memory import Batch, Replay
from steadylearn.networks import Classifier, Outputs
from steadylearn.settings import Settings

Forward = Callable[[Tensor], Tensor]
"""A function from pixels to logits."""

# For losses with many terms, for which the learner's default SGD learning rate is too high.
ADAM_SETTINGS: Mapping[str, Any] = {"optimizer": "adam", "learning_rate": 1e-3}

# The ratio of candidates to replayed samples in the MIR and DVC papers.
_CANDIDATES_PER_REPLAY_SAMPLE = 5


@dataclass(frozen=True)
class Plan:
    """The data of one optimizer step. `Method.prepare` returns it and `Method.loss` receives it.

    Attributes:
        stream: The unaugmented stream batch, which add-ons reuse.
        replay: The unaugmented replay batch, which add-ons reuse. It can be empty.
        views: The batches that the loss trains on.
        to_store: If the method sets `stores_logits`, its loss stores the stream logits under "logits".
        added: The result of each add-on's `add_views`, by the add-on's name.

    Examples:
        >>> batch = Batch(torch.zeros(2, 3, 8, 8), torch.tensor([0, 1]), torch.ones(2))
        >>> plan = Plan(batch, batch[:1], views=(batch,))
        >>> len(plan.join_batches())
        3
    """

    stream: Batch
    replay: Batch
    views: tuple[Batch, ...]
    to_store: dict[str, Tensor] = field(default_factory=dict, kw_only=True)
    added: dict[str, list[Batch]] = field(default_factory=dict, kw_only=True)

    def join_batches(self) -> Batch:
        """Concatenate the unaugmented stream and replay batches."""
        return self.stream.join(self.replay)

    def find_weights(self, pixels: Tensor) -> Tensor:
        """Return the weights of the view whose `pixels` is this object, or ones if there is no such view."""
        views = [*self.views, *(view for added_views in self.added.values() for view in added_views)]
        return next((view.weights for view in views if view.pixels is pixels), pixels.new_ones(len(pixels)))


@dataclass(frozen=True)
class Group:
    """An unaugmented batch that a method passes through the network separately.

    Attributes:
        batch: The samples.
        class_mask: The classes in the softmax of its cross-entropy, or None for all.
    """

    batch: Batch
    class_mask: Tensor | None = None


@dataclass(frozen=True)
class MethodPredictor:
    """A predictor that a method defines."""

    name: str

    def __post_init__(self) -> None:
        if self.name != self.name.lower():
            raise InputError(f"A predictor's name must be in lower case, got {self.name!r}.")


@dataclass(frozen=True)
class Blend(MethodPredictor):
    """A predictor whose parameters are a linear combination, with the live network's BatchNorm statistics.

    Attributes:
        name: The predictor's name, in lower case.
        coefficients: The coefficient of "live" and of each of the method's `teachers`.

    Examples:
        >>> Blend("midpoint", {"live": 0.5, "ema:0.99": 0.5}).name
        'midpoint'
    """

    coefficients: Mapping[str, float]


@dataclass(frozen=True)
class Readout(MethodPredictor):
    """A predictor that applies the module from `Method.readout` to a teacher's features.

    Attributes:
        name: The predictor's name, in lower case.
        teacher: One of the method's `teachers`.

    Examples:
        >>> Readout("prototypes", "ema:0.99").teacher
        'ema:0.99'
    """

    teacher: str


class Probe(Protocol):
    """Forward passes without gradients or side effects. The engine sets one as `Method.probe`."""

    @property
    def networks(self) -> Sequence[Classifier]:
        """The live networks, `Method.network_count` of them."""

    @property
    def tasks_ended(self) -> int:
        """The number of completed tasks, if the method sets `needs_boundaries`."""

    def live(self, network: Classifier, pixels: Tensor) -> Outputs:
        """Run a network with its current weights and the BatchNorm statistics of the batch.

        Args:
            network: A live network, or a frozen copy of one.
            pixels: The inputs.

        Returns:
            The features and the logits.
        """

    def after_step(self, network: Classifier, pixels: Tensor, loss: Callable[[Forward], Tensor]) -> Outputs:
        """Run a network as `live` does, with its weights after one virtual SGD step.

        Args:
            network: A live network.
            pixels: The inputs.
            loss: Computes the loss of that step, given a function from pixels to logits.

        Returns:
            The features and the logits.
        """

    def blended(self, network: Classifier, pixels: Tensor, coefficients: Mapping[str, float], /) -> Outputs:
        """Run a network as `live` does, with a linear combination of its weights and their averages.

        Args:
            network: A live network.
            pixels: The inputs.
            coefficients: The coefficient of "live" and of each of the method's `teachers`.

        Returns:
            The features and the logits.
        """

    def evaluated(self, network: Classifier, pixels: Tensor, name: str) -> Outputs:
        """Run a network or one of its averages in evaluation mode.

        Args:
            network: A live network.
            pixels: The inputs.
            name: "live", or one of the method's `teachers`.

        Returns:
            The features and the logits.
        """


class Method(nn.Module, ABC):
    """The base class of all methods. A method selects the data of a step and computes its loss.

    The engine owns the loop, the optimizer, the device and the precision. Keep state in buffers and update
    them in place: buffers are saved, and restored after a non-finite step.

    A subclass implements `prepare` and `loss`. The other hooks are optional:

    | Hook | Called |
    |---|---|
    | `make_kit` | Once per network, when the learner is built |
    | `grow` | After `make_kit`, and whenever the head's capacity increases |
    | `prepare` | Once per optimizer step |
    | `loss_per_network` | Once per optimizer step |
    | `loss` | By `loss_per_network`, once per network |
    | `end_task` | At each task boundary, if `needs_boundaries` is set |
    | `readout` | Before a prediction, if `own_predictor` is a `Readout` |
    | `raw_groups`, `transform_logits` | By add-ons |

    Args:
        **options: Values for the fields of the nested class `Options`.

    Raises:
        InputError: If an option is unknown, missing or invalid.

    Examples:
        >>> from steadylearn import Learner
        >>> from steadylearn.methods import cross_entropy
        >>> class FineTuning(Method):
        ...     def prepare(self, stream, replay, generator):
        ...         return Plan(stream, stream[:0], views=(stream,))
        ...     def loss(self, network, plan):
        ...         return cross_entropy(network(plan.stream.pixels), plan.stream)
        >>> learner = Learner(FineTuning(), model=nn.Linear(2, 4))
        >>> _ = learner.learn(torch.eye(2), ["a", "b"])
        >>> learner.classes
        ['a', 'b']
    """

    class Options(Settings):
        """The method's options. A subclass extends its parent's `Options`."""

        store_first: bool = False
        """Add the stream batch to the memory before its passes instead of after them."""

    capturable = True
    """Whether a step has fixed shapes and reads nothing from the device, as CUDA graph capture requires."""
    stores_logits = False
    """Whether the memory stores logits with each sample. The logits of classes added later are 0."""
    needs_boundaries = False
    """Whether `end_task` is called and `probe.tasks_ended` is counted."""
    needs_images = False
    """Whether vector inputs, such as a frozen model's features, are rejected."""
    network_count = 1
    """The number of networks that are trained."""
    teachers: tuple[str, ...] = ()
    """The weight averages that the method reads through `probe`, such as "ema:0.99"."""
    own_predictor: Blend | Readout | None = None
    """A predictor that the method defines. It becomes the learner's default."""
    default_settings: Mapping[str, Any] = {}
    """Learner settings that apply unless the user sets them."""
    largest_side: int | None = None
    """Images with a longer side are reduced to a square of this size, unless `image_size` is set."""

    probe: Probe
    """Runs the networks and the teachers without side effects. Available in `prepare` and `loss`."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = self.Options.parse(options)
        self.kits = nn.ModuleList()

    @abstractmethod
    def prepare(self, stream: Batch, replay: Replay, generator: torch.Generator) -> Plan:
        """Select the replay batch and draw the views for one optimizer step.

        Args:
            stream: The unaugmented stream batch.
            replay: Draws batches from the memory.
            generator: The source of all random numbers.

        Returns:
            The data that `loss` receives.
        """

    @abstractmethod
    def loss(self, network: Classifier, plan: Plan) -> Tensor:
        """Compute the loss of one network.

        Args:
            network: Maps pixels to one logit per row of the head. Unused rows have the logit -1e9, and
                `network.head.active` marks the others. `network.outputs(pixels)` also returns the features.
            plan: The result of `prepare`.

        Returns:
            A scalar tensor.
        """

    def loss_per_network(self, networks: Sequence[Classifier], plan: Plan) -> list[Tensor]:
        """Compute the losses of all networks. Override it if a loss depends on another network.

        Args:
            networks: The live networks.
            plan: The result of `prepare`.

        Returns:
            One scalar tensor per network.
        """
        return [self.loss(network, plan) for network in networks]

    def raw_groups(self, plan: Plan) -> list[Group]:
        """List the unaugmented batches, for an add-on that must keep the method's separate forward passes.

        Args:
            plan: The result of `prepare`.

        Returns:
            By default, one group with the stream and replay batches.
        """
        return [Group(plan.join_batches())]

    def transform_logits(self, logits: Tensor) -> Tensor:
        """Transform logits as the method does in training. Add-ons apply it to the logits of their terms.

        Args:
            logits: The output of a network or a teacher.

        Returns:
            By default, `logits` unchanged.
        """
        return logits

    def make_kit(self, network: Classifier) -> nn.Module | None:
        """Create the method's state for one network, such as an auxiliary head. Its parameters are trained.

        Args:
            network: The network that the state belongs to.

        Returns:
            A module, or None if the method has no per-network state.
        """
        return None

    def kit(self, network: Classifier) -> Any:
        """Get the method's state for one network.

        Args:
            network: A live network, or a copy of one.

        Returns:
            The module that `make_kit` created for it.
        """
        return self.kits[network.index]

    def readout(self, teacher: Classifier) -> nn.Module:
        """Create the head of a `Readout` predictor. It is reused until the next step.

        Args:
            teacher: The weight average that computes the features.

        Returns:
            A module that maps features to logits. By default, the teacher's head.
        """
        return teacher.head

    def grow(self, capacity: int) -> None:
        """Extend per-class buffers, usually with `steadylearn.tensors.grow_buffers`. Called between steps.

        Args:
            capacity: The head's row count.
        """

    def end_task(self, networks: Sequence[Classifier]) -> None:
        """Update the method's state at a task boundary. Called between steps, if `needs_boundaries` is set.

        Args:
            networks: The live networks.
        """

    def all_options(self) -> dict[str, Any]:
        """Return the options as JSON values, with each add-on's options in a table under its name."""
        return self.options.model_dump(mode="json")

    def has_options(self, options: Mapping[str, Any]) -> bool:
        """Return True if `options`, completed with the defaults, equals `all_options()`."""
        return self.options.is_equivalent_to(options)


class Augmenting(Method):
    """The base class of methods that train on augmented views. It adds the options `augment` and `padding`.

    Examples:
        >>> from steadylearn.methods import ER
        >>> batch = Batch(torch.rand(2, 3, 8, 8), torch.tensor([0, 1]), torch.ones(2))
        >>> ER(augment="crop").paired(batch, torch.Generator()).labels.tolist()
        [0, 1, 0, 1]
    """

    class Options(Method.Options):
        augment: Pipeline = "none"
        """The name of the augmentation pipeline."""
        padding: int | None = Field(None, ge=0, le=256)
        """The border of "crop", "partial" and "mild", in pixels. By default 1/8 of the shorter side."""

    options: Options

    def view(self, batch: Batch, generator: torch.Generator) -> Batch:
        """Augment a batch with the pipeline `options.augment`.

        Args:
            batch: The samples. It can be empty.
            generator: The generator that `prepare` received.

        Returns:
            One view per sample, or two with the pipeline "gsa".
        """
        return augment_batch(batch, self.options.augment, generator, self.options.padding)

    def paired(self, batch: Batch, generator: torch.Generator) -> Batch:
        """Append one augmented view of each sample to a batch.

        Args:
            batch: The samples. It can be empty.
            generator: The generator that `prepare` received.

        Returns:
            The unaugmented samples, followed by their views in the same order.
        """
        return batch.join(self.view(batch, generator)[: len(batch)])


class RetrievalMethod(Augmenting):
    """The base class of methods that replay the samples most interfered with by a step on the stream."""

    class Options(Augmenting.Options):
        candidates: int | None = Field(None, ge=1, le=20_480)
        """The number of samples to select the replay batch from. By default 5 x `replay_size`."""

    options: Options

    @abstractmethod
    def compute_retrieval_score(self, outputs: Outputs, candidates: Batch) -> Tensor:
        """Return one score per candidate. A higher score indicates a larger prediction error."""

    def retrieve_batch(self, replay: Replay, stream_loss: Callable[[Forward], Tensor]) -> Batch:
        """Return the candidates whose scores would increase most after an SGD step on `stream_loss`."""
        candidates = replay.sample(self.options.candidates or _CANDIDATES_PER_REPLAY_SAMPLE * replay.size)
        if len(candidates) <= replay.size:
            return candidates
        network = self.probe.networks[0]
        initial_scores = self.compute_retrieval_score(self.probe.live(network, candidates.pixels), candidates)
        updated_outputs = self.probe.after_step(network, candidates.pixels, stream_loss)
        score_increases = self.compute_retrieval_score(updated_outputs, candidates) - initial_scores
        selected_indices = score_increases.topk(replay.size).indices
        if self.options.augment != "none":
            # Augmentations are assigned by position. In score order, a rounding error that swaps two nearly
            # equal scores would also swap their augmentations.
            selected_indices = selected_indices.sort().values
        return candidates[selected_indices].duplicate_if_single()


def augment_batch(
    batch: Batch, pipeline: Pipeline, generator: torch.Generator, padding: int | None = None
) -> Batch:
    """Apply `pipeline` to the pixels. If it returns two views per sample, the other fields are repeated."""
    if not batch:
        return batch
    pixels = apply_pipeline(batch.pixels, pipeline, generator, padding)
    return (batch if len(pixels) == len(batch) else batch.join(batch)).with_pixels(pixels)
