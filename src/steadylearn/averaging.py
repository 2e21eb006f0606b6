"""Running averages of a model's weights, and the weighting schemes that define them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import le
from typing import Any, Literal, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from steadylearn.errors import InputError, make_unknown_name_error
from steadylearn.tensors import (
    State,
    copy_state,
    copy_tensors,
    extract_state,
    get_named_tensors,
    make_frozen_copy,
    prefix_state,
    unwrap_module,
)

__all__ = ["WeightAverage", "step_shares", "task_shares"]

NewRows = Literal["lifetime", "zero"]
StepWeight = Callable[[Tensor], Tensor | float]

_WARMUP_DECAY = 0.9
# The "growing" scheme averages over about 1 / _GROWING_OFFSET of the steps so far.
_GROWING_OFFSET = 6
# Far beyond this step count, fp32 rounding discards updates, so the average switches to fp64.
_MAX_FP32_STEPS = 2**13
_HALF_DTYPES = (torch.bfloat16, torch.float16)

# The recurrences of Soutif-Cormerais et al. (2023), in closed form. Their names describe the increments.
_STEP_WEIGHTS: dict[str, StepWeight] = {
    "uniform": torch.ones_like,
    "linear": lambda step: step,
    "logarithmic": lambda step: torch.lgamma(step + 1),
    "quadratic": lambda step: step * (step + 1) * (2 * step + 1) / 6,
}


class WeightAverage:
    """A running average of the parameters and floating-point buffers of a model.

    Integer, boolean and non-persistent buffers, non-finite buffer values and the statistics of quantization
    observers are copied from the model instead. Layers may be added or grown between updates.

    Args:
        model: The model being trained. `torch.compile` and data-parallel wrappers are removed.
        scheme: "ema:DECAY", "growing:DECAY", "uniform", "linear", "logarithmic", "quadratic", or a function
            from the step number (a tensor, from 1) to the weight of that step.
        warmup: With 0, the initial weights do not contribute. Otherwise an "ema" starts from the initial
            weights and uses decay 0.9 for this many steps.
        new_rows: When a tensor grows, its new rows are averaged over their "lifetime", or count as "zero" for
            the earlier steps.

    Raises:
        InputError: If `scheme` or `new_rows` is invalid, or `model` has no initialized weights.

    Examples:
        >>> model = nn.Linear(1, 1, bias=False)
        >>> average = WeightAverage(model, "uniform")
        >>> for value in (1.0, 3.0):  # One optimizer step each.
        ...     _ = nn.init.constant_(model.weight, value)
        ...     average.update()
        >>> average.model.weight.item()
        2.0
    """

    def __init__(
        self,
        model: nn.Module,
        scheme: str | StepWeight = "ema:0.99",
        *,
        warmup: int = 0,
        new_rows: NewRows = "lifetime",
    ) -> None:
        self._scheme = parse_scheme(scheme, warmup)
        if new_rows not in get_args(NewRows):
            raise make_unknown_name_error("new_rows", str(new_rows), get_args(NewRows))
        self._rows_start_at_zero = new_rows == "zero" and not self._scheme.includes_initial_weights
        self._live_model = unwrap_module(model)
        live_tensors = get_named_tensors(self._live_model)
        if not live_tensors or any(nn.parameter.is_lazy(tensor) for tensor in live_tensors.values()):
            raise InputError(
                f"model ({type(self._live_model).__name__}) has no initialized weights to average. "
                "If it has lazy modules, run a forward pass first."
            )
        self._averaged_model = _create_averaged_copy(self._live_model)
        # Coverage is the fraction of the scheme's total weight that updates have contributed. Dividing the
        # rate by it is the bias correction. Tensors that were extended later track it per element.
        self._initial_coverage = float(self._scheme.includes_initial_weights)
        # The step count, the sum of the step weights, and the coverage.
        self._counters = torch.tensor([0.0, 0.0, self._initial_coverage], dtype=torch.float64)
        self._element_coverage: State = {}
        self._fp64_tensors: State = {}
        # An upper bound of `steps` that is known without reading from the device.
        self._max_step_count = 0.0
        self.revision = 0
        """Incremented whenever the tensors that an update writes are replaced."""
        self._index_tensors(live_tensors)

    @property
    def model(self) -> nn.Module:
        """The averaged model, in evaluation mode."""
        self._sync_with_live_model()
        return self._averaged_model

    @property
    def steps(self) -> float:
        """The number of steps averaged so far."""
        return float(self._counters[0])

    def update(self, fraction: float | Tensor = 1.0) -> None:
        """Add the model's current weights to the average. Call it after each optimizer step.

        Args:
            fraction: The fraction of a step that this update counts as, from 0 to 1.

        Raises:
            InputError: If `fraction` is out of range, or a custom scheme's weights are negative or overflow.
        """
        is_valid_number = isinstance(fraction, int | float) and 0 <= fraction <= 1
        if not is_valid_number and not isinstance(fraction, Tensor):
            raise InputError(f"fraction must be a number from 0 to 1, got {fraction!r:.40}.")
        self.update_averages([self], fraction)

    @staticmethod
    @torch.no_grad()
    def update_averages(averages: Sequence["WeightAverage"], fraction: float | Tensor) -> None:
        """Update several averages of the same model, with one traversal of its tensors."""
        if not averages:
            return
        live_tensors = averages[0]._sync_with_live_model()
        layout = averages[0]._layout
        upcast_tensors = {name: _upcast_half(tensor) for name, tensor in live_tensors.items()}
        fraction = averages[0]._counters.new_zeros(()) + fraction
        for average in averages:
            average._sync_layout(live_tensors, layout)
            average._accumulate_weights(upcast_tensors, fraction)
            average._copy_unaveraged_tensors(live_tensors)

    @torch.no_grad()
    def reset_rows(self, names: Sequence[str], rows: slice) -> None:
        """Treat `rows` of the named tensors as new, for a head that unmasks rows instead of growing."""
        live_tensors = self._sync_with_live_model()
        for name in names:
            if not self._rows_start_at_zero:
                self.revision += name not in self._element_coverage
                self._element_coverage[name] = self._get_element_coverage(name)
                self._element_coverage[name][rows] = self._initial_coverage
            self._tensors[name][rows] = 0 if self._rows_start_at_zero else live_tensors[name][rows]
            if self._fp64_tensors:
                self._fp64_tensors[name][rows] = self._tensors[name][rows]
        self._copy_unaveraged_tensors(live_tensors)

    def can_replay_updates(self, update_count: int) -> bool:
        """Return True if the next `update_count` updates need no host code and can be captured."""
        return bool(self._fp64_tensors) or not self._requires_fp64(self._max_step_count + update_count)

    def record_replayed_updates(self, update_count: int) -> None:
        """Account for `update_count` updates that a CUDA graph ran."""
        self._max_step_count += update_count

    def state_dict(self) -> State:
        """Return the state of the average.

        Returns:
            Tensors by name. As in PyTorch, they are references, not copies.
        """
        self._sync_with_live_model()
        return self._build_state(self._element_coverage, self._fp64_tensors)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore the average. The model's tensors must have the shapes that they had when it was saved.

        Args:
            state: A result of `state_dict`.

        Raises:
            ValueError: If a tensor is missing, unexpected or of another shape.
        """
        self._sync_with_live_model()
        coverage = {
            name: self._get_element_coverage(name).clone() for name in extract_state("coverage", state)
        }
        fp64_tensors = {name: _copy_to_fp64(self._tensors[name]) for name in extract_state("fp64", state)}
        copy_state(self._build_state(coverage, fp64_tensors), state)
        self._element_coverage, self._fp64_tensors, self._max_step_count = coverage, fp64_tensors, self.steps
        self.revision += 1

    def _build_state(self, element_coverage: State, fp64_tensors: State) -> State:
        return (
            {"clock": self._counters}
            | prefix_state("model", self._tensors)
            | prefix_state("coverage", element_coverage)
            | prefix_state("fp64", fp64_tensors)
        )

    def _accumulate_weights(self, live_tensors: State, fraction: Tensor) -> None:
        self._switch_to_fp64_if_required()
        self._max_step_count += 1
        steps, total_weight, coverage = self._counters.unbind()
        steps += fraction
        weight = self._scheme.compute_weight(steps, fraction)
        total_weight += weight
        rate = self._scheme.compute_rate(steps, fraction, weight, total_weight)

        averaged_tensors = self._fp64_tensors or self._tensors
        if self._fp64_tensors:
            live_tensors = {
                name: live_tensors[name].to(tensor.dtype) for name, tensor in averaged_tensors.items()
            }
        corrected_rate = rate if self._scheme.includes_initial_weights else _advance_coverage(coverage, rate)
        for name_group in self._name_groups:
            if names := [name for name in name_group if name not in self._element_coverage]:
                _lerp_tensors(
                    [averaged_tensors[key] for key in names],
                    [live_tensors[key] for key in names],
                    corrected_rate,
                )
        for name, coverage in self._element_coverage.items():
            rates = _advance_coverage(coverage, rate.to(coverage))
            averaged_tensors[name].lerp_(live_tensors[name], rates.to(averaged_tensors[name]))
        # Interpolating from infinity gives NaN permanently, so a non-finite element takes the live value.
        for name in self._unbounded_names:
            tensor = averaged_tensors[name]
            torch.where(tensor.abs() < math.inf, tensor, live_tensors[name], out=tensor)
        if self._fp64_tensors:
            torch._foreach_copy_(
                [self._tensors[name] for name in averaged_tensors], list(averaged_tensors.values())
            )

    def _switch_to_fp64_if_required(self) -> None:
        if self._fp64_tensors or not self._requires_fp64(self._max_step_count):
            return
        self._max_step_count = self.steps  # Reads from the device.
        if self._max_step_count >= _MAX_FP32_STEPS:
            self._fp64_tensors = {name: _copy_to_fp64(self._tensors[name]) for name in self._averaged_names}
            self.revision += 1

    def _requires_fp64(self, step_count: float) -> bool:
        return (
            min(step_count, self._scheme.horizon) >= _MAX_FP32_STEPS and self._counters.dtype == torch.float64
        )

    def _get_element_coverage(self, name: str) -> Tensor:
        if name in self._element_coverage:
            return self._element_coverage[name]
        return torch.empty_like(self._tensors[name], dtype=self._counters.dtype).copy_(self._counters[2])

    def _copy_unaveraged_tensors(self, live_tensors: State) -> None:
        names = self._copied_names
        copy_tensors([self._tensors[name] for name in names], [live_tensors[name] for name in names])

    def _index_tensors(self, live_tensors: State) -> None:
        """Record the layout, and group the tensor names by update rule."""
        self.revision += 1
        self._layout = _describe_layout(live_tensors)
        self._tensors = get_named_tensors(self._averaged_model)
        averaged_names = _find_averaged_names(self._live_model)
        self._averaged_names = [name for name in live_tensors if name in averaged_names]
        self._copied_names = [name for name in live_tensors if name not in averaged_names]
        # Masks and running extremes can hold infinity. Parameters and BatchNorm statistics are assumed
        # to be finite, because checking them would slow every update.
        self._unbounded_names = [
            name
            for name, _ in self._live_model.named_buffers()
            if name in averaged_names and not name.endswith(("running_mean", "running_var"))
        ]
        name_groups: dict[object, list[str]] = {}
        for name in self._averaged_names:
            name_groups.setdefault((self._tensors[name].device, self._tensors[name].dtype), []).append(name)
        self._name_groups = list(name_groups.values())
        device = next(iter(live_tensors.values())).device
        self._counters = self._counters.to(device, _get_counter_dtype(device))

    def _sync_with_live_model(self) -> State:
        """Return the live tensors. Rebuild the average if their names, shapes, dtypes or devices changed."""
        live_tensors = get_named_tensors(self._live_model)
        self._sync_layout(live_tensors, _describe_layout(live_tensors))
        return live_tensors

    def _sync_layout(self, live_tensors: State, layout: list[object]) -> None:
        if layout != self._layout:
            with torch.inference_mode(False), torch.no_grad():
                self._rebuild_averaged_model(live_tensors)
        self._layout = layout  # Averages that hold the same list object compare its items by identity.

    def _rebuild_averaged_model(self, live_tensors: State) -> None:
        model = _create_averaged_copy(self._live_model)
        tensors = get_named_tensors(model)
        coverage: State = {}
        for name in _find_averaged_names(self._live_model):
            new_tensor, old_tensor = tensors[name], self._tensors.get(name)
            if (
                old_tensor is None
                or old_tensor.ndim != new_tensor.ndim
                or not all(map(le, old_tensor.shape, new_tensor.shape))
            ):
                coverage[name] = self._create_element_coverage(new_tensor)
                continue
            overlap = tuple(map(slice, old_tensor.shape))
            if self._rows_start_at_zero:
                new_tensor.zero_()
            if name in self._element_coverage or (
                old_tensor.shape != new_tensor.shape and not self._rows_start_at_zero
            ):
                coverage[name] = self._create_element_coverage(new_tensor)
                coverage[name][overlap] = self._get_element_coverage(name)[overlap]
            new_tensor[overlap] = old_tensor[overlap]
        # Replacing the contents keeps earlier references to `self.model` valid.
        self._averaged_model.__dict__ = model.__dict__
        self._element_coverage, self._fp64_tensors = dict(sorted(coverage.items())), {}
        self._index_tensors(live_tensors)

    def _create_element_coverage(self, tensor: Tensor) -> Tensor:
        return torch.full_like(tensor, self._initial_coverage, dtype=_get_counter_dtype(tensor.device))


def step_shares(scheme: str | StepWeight, steps: int, *, warmup: int = 0) -> NDArray[np.float64]:
    """Compute the fraction that each optimizer step contributes to an average.

    Args:
        scheme: As for `WeightAverage`.
        steps: The number of steps.
        warmup: As for `WeightAverage`.

    Returns:
        One fraction per step. They sum to 1, minus the fraction of the initial weights if `warmup` > 0.

    Raises:
        InputError: If `scheme` is invalid or `steps` is 0.

    Examples:
        >>> step_shares("linear", 4).round(2).tolist()
        [0.1, 0.2, 0.3, 0.4]
    """
    return task_shares(scheme, np.ones(steps), warmup=warmup)


def task_shares(
    scheme: str | StepWeight, task_steps: Sequence[float] | NDArray[np.float64], *, warmup: int = 0
) -> NDArray[np.float64]:
    """Compute the fraction that each task contributes to an average.

    Args:
        scheme: As for `WeightAverage`.
        task_steps: The number of optimizer steps in each task. They can be fractional.
        warmup: As for `WeightAverage`.

    Returns:
        One fraction per task. They sum to 1, minus the fraction of the initial weights if `warmup` > 0.

    Raises:
        InputError: If `scheme` is invalid, a step count is negative, or all are 0.

    Examples:
        >>> task_shares("ema:0.99", [222, 222, 222]).round(2).tolist()
        [0.01, 0.1, 0.89]
    """
    parsed_scheme = parse_scheme(scheme, warmup)
    step_counts = np.asarray(task_steps, np.float64)
    if (
        step_counts.ndim != 1
        or not (np.isfinite(step_counts) & (step_counts >= 0)).all()
        or not step_counts.any()
    ):
        raise InputError(
            "task_steps must list the number of steps in each task, with none negative and at least one "
            f"positive, got {task_steps!r:.60}."
        )
    task_ends = step_counts.cumsum()
    # A step in which a task ends is split into two fractional updates.
    update_times = np.union1d(np.arange(1, task_ends[-1]), task_ends[task_ends > 0])
    steps, fractions = torch.from_numpy(update_times), torch.from_numpy(np.diff(update_times, prepend=0))
    weights = parsed_scheme.compute_weight(steps, fractions)
    rates = parsed_scheme.compute_rate(steps, fractions, weights, weights.cumsum(0)).numpy()
    later_decay = np.append(np.cumprod(1 - rates[:0:-1])[::-1], 1)
    task_indices = np.searchsorted(task_ends, update_times)
    task_fractions = np.bincount(task_indices, rates * later_decay, len(task_ends)).astype(np.float64)
    return task_fractions if parsed_scheme.includes_initial_weights else task_fractions / task_fractions.sum()


@dataclass(frozen=True)
class ExponentialScheme:
    """An exponential moving average (EMA)."""

    decay: float
    warmup: int

    @property
    def includes_initial_weights(self) -> bool:
        return self.warmup > 0

    @property
    def horizon(self) -> float:
        """The approximate maximum number of steps that contribute to the average."""
        return 1 / (1 - self.decay)

    def compute_weight(self, steps: Tensor, fraction: Tensor) -> Tensor:
        """Return zeros: exponential weights would overflow, and the rate does not depend on them."""
        return torch.zeros_like(steps)

    def compute_rate(self, steps: Tensor, fraction: Tensor, weight: Tensor, total_weight: Tensor) -> Tensor:
        """Return the fraction of the average that this update replaces, before bias correction."""
        decay = torch.full_like(steps, self.decay).masked_fill(steps <= self.warmup, _WARMUP_DECAY)
        return 1 - decay**fraction


@dataclass(frozen=True)
class GrowingScheme(ExponentialScheme):
    """An EMA whose horizon is proportional to the step count, until its decay reaches `decay`."""

    def compute_rate(self, steps: Tensor, fraction: Tensor, weight: Tensor, total_weight: Tensor) -> Tensor:
        decay = (steps / (steps + _GROWING_OFFSET)).clamp(max=self.decay)
        return 1 - decay**fraction


@dataclass(frozen=True)
class WeightedScheme:
    """A weighted mean of all steps."""

    step_weight: StepWeight
    includes_initial_weights = False
    horizon = math.inf

    def compute_weight(self, steps: Tensor, fraction: Tensor) -> Tensor:
        return fraction * self.step_weight(steps.ceil().clamp(min=1))

    def compute_rate(self, steps: Tensor, fraction: Tensor, weight: Tensor, total_weight: Tensor) -> Tensor:
        # While the total is 0, as after the first logarithmic step, the average equals the live model.
        return torch.where(total_weight > 0, weight / total_weight, fraction.ceil())


@dataclass(frozen=True)
class CustomScheme(WeightedScheme):
    """A weighted mean whose weights come from a user's function, and are validated."""

    def compute_weight(self, steps: Tensor, fraction: Tensor) -> Tensor:
        if steps.ndim:  # The function need not be vectorized.
            return torch.stack(list(map(self.compute_weight, steps, fraction)))
        return super().compute_weight(steps, fraction)

    def compute_rate(self, steps: Tensor, fraction: Tensor, weight: Tensor, total_weight: Tensor) -> Tensor:
        is_invalid = ~total_weight.isfinite() | (weight < 0)
        if is_invalid.any():
            raise InputError(
                f"The weights of scheme are negative or overflow at step {float(steps[is_invalid][0]):g}. "
                "For weights that grow exponentially, use 'ema:DECAY'."
            )
        return super().compute_rate(steps, fraction, weight, total_weight)


def parse_scheme(scheme: str | StepWeight, warmup: int = 0) -> ExponentialScheme | WeightedScheme:
    """Convert the `scheme` argument of `WeightAverage` to a scheme object, or raise `InputError`."""
    if callable(scheme):
        return CustomScheme(scheme)
    scheme_name, _, decay_text = str(scheme).strip().lower().partition(":")
    if scheme_name in _STEP_WEIGHTS and not decay_text:
        return WeightedScheme(_STEP_WEIGHTS[scheme_name])
    if scheme_name not in ("ema", "growing"):
        raise make_unknown_name_error("average", str(scheme), ["ema:0.99", "growing:0.995", *_STEP_WEIGHTS])
    try:
        decay = float(decay_text)
    except ValueError:
        decay = math.nan
    if not 0 <= decay < 1:
        raise InputError(f"The average {scheme!r} requires a decay in [0, 1), as in '{scheme_name}:0.99'.")
    return ExponentialScheme(decay, warmup) if scheme_name == "ema" else GrowingScheme(decay, 0)


def _create_averaged_copy(model: nn.Module) -> nn.Module:
    """Return a frozen copy in evaluation mode, in at least fp32: half precision loses small updates."""
    averaged_model = make_frozen_copy(model).eval()
    half_tensors = [
        tensor for tensor in get_named_tensors(averaged_model).values() if tensor.dtype in _HALF_DTYPES
    ]
    for tensor in half_tensors:
        tensor.data = tensor.data.float()
    if half_tensors:
        averaged_model.register_forward_pre_hook(_upcast_inputs, with_kwargs=True)
    return averaged_model


def _find_averaged_names(model: nn.Module) -> set[str]:
    """Return the names of the tensors to average. Counters, flags, caches and masks are copied instead."""
    eligible_ids = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    # A quantizer's scale is valid only together with its integer zero point, which cannot be averaged.
    # Observers and fake quantizers of torch.ao and torchao all define calculate_qparams.
    for module in model.modules():
        if hasattr(module, "calculate_qparams"):
            eligible_ids.difference_update(map(id, module.buffers(recurse=False)))
    return {name for name, tensor in model.named_parameters() if _is_dense_float(tensor)} | {
        name
        for name, tensor in model.named_buffers()
        if _is_dense_float(tensor) and id(tensor) in eligible_ids and tensor.isfinite().all()
    }


def _is_dense_float(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and (tensor.is_floating_point() or tensor.is_complex())


def _upcast_half(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in _HALF_DTYPES else value


def _upcast_inputs(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return tuple(map(_upcast_half, args)), {name: _upcast_half(value) for name, value in kwargs.items()}


def _lerp_tensors(targets: list[Tensor], sources: list[Tensor], rate: Tensor) -> None:
    rate = rate.to(targets[0])
    if targets[0].is_cuda:
        # With a tensor as its weight, _foreach_lerp_ launches one kernel per target.
        differences = torch._foreach_sub(sources, targets)
        torch._foreach_mul_(differences, rate)
        torch._foreach_add_(targets, differences)
    else:
        torch._foreach_lerp_(targets, sources, [rate] * len(targets))


def _get_counter_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def _copy_to_fp64(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float64), copy=True)


def _describe_layout(tensors: State) -> list[object]:
    return [(name, tensor.shape, tensor.dtype, tensor.device) for name, tensor in tensors.items()]


def _advance_coverage(coverage: Tensor, rate: Tensor) -> Tensor:
    """Add one update to `coverage` in place, and return the bias-corrected rate."""
    return (rate / coverage.addcmul_(rate, 1 - coverage)).nan_to_num_(0)
