"""CPU speed of training and prediction, relative to baselines that are timed in the same process."""

from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Annotated, Literal
from unittest.mock import patch

import torch
import typer
from timm.utils import ModelEmaV3
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from benchmarks.common import RoundCount, make_random_batch, measure_process, time_call, time_interleaved
from steadylearn import Learner, WeightAverage
from steadylearn.experiment.config import load_config
from steadylearn.experiment.experiment import Experiment, load_run_dataset
from steadylearn.methods.registry import ADD_ONS, METHODS
from steadylearn.networks import BACKBONES, TIMM_PREFIX, Classifier, build_resnet18, create_timm_model

# A task of `soutif2023` has 74 full batches, which must also cover the warmup.
BatchCount = Annotated[int, typer.Option("--batches", min=1, max=70)]
WARMUP_COUNT = 2
PAPER_TASK_INDEX = 9
AVALANCHE_METHODS = {"er": {}, "rar": {}, "er-ace": {}, "mir": {"candidates": 160}, "der++": {}}
STEP_CASES = [
    *METHODS,
    *(f"er+{name}" for name in ADD_ONS),
    "steady@32@slim-resnet18",
    *(f"{method}@{image_size}" for image_size in (84, 224) for method in ("er", "steady")),
    *(f"{method}@32@resnet18" for method in ("er", "steady")),
    *(
        f"{method}@224@{model}"
        for model in ("resnet18-imagenet", "timm/resnet18")
        for method in ("er", "steady")
    ),
]
ROUNDS_BY_IMAGE_COUNT = {1: 50, 32: 7, 10_000: 1}
PLAIN_CHUNK_SIZE = 64
SEVEN_AVERAGES = "ema:0.99,ema:0.995,ema:0.999,uniform,linear,logarithmic,quadratic"
KERNEL_INSTALLERS = {"winograd": "convert_to_winograd", "narrow_batch_norm": "use_packed_batch_norm"}


class SteadylearnJob:
    """Processes the batches of one task, with a memory filled from the earlier tasks."""

    def __init__(self, task_index: int, **settings) -> None:
        config = load_config("soutif2023", device="cpu", **settings)
        self.experiment = Experiment(config, load_run_dataset(config))
        tasks = self.experiment.tasks[: task_index + 1]
        for task in tasks[:-1]:
            self.experiment.learner.remember(*self.experiment.read_examples(task.stream))
        self.events = (event for event in self.experiment.events if event.task_index == task_index)
        self.baseline_arguments = self.experiment.config, self.experiment.dataset, tasks

    def train_batch(self) -> None:
        self.event = next(self.events)
        self.experiment.learner.learn(*self.experiment.read_examples(self.event.image_indices))

    def evaluate_validation(self) -> None:
        self.experiment.evaluate_validation(self.event)
        self.experiment.read_accuracy("validation")


class PlainLoop:
    """Repeats a method's forward passes, backward passes and SGD steps in eager fp32 PyTorch.

    It has no augmentation, memory or averages, so its time is a lower bound for a plain implementation.
    """

    def __init__(self, model: str, forward_passes: list, step_count: int) -> None:
        self.forward_passes = [(torch.randn(shape), *flags) for shape, *flags in forward_passes]
        self.network = build_plain_network(model, tuple(forward_passes[0][0][2:]))
        self.network(self.forward_passes[0][0])
        self.optimizer = torch.optim.SGD(self.network.parameters(), lr=1e-4)
        self.step_count = step_count

    def train_batches(self, batch_count: int = 1) -> None:
        for _ in range(batch_count):
            for inputs, is_training, requires_grad in self.forward_passes:
                with torch.set_grad_enabled(requires_grad):
                    logits = self.network.train(is_training)(inputs)
                if requires_grad:
                    nn.functional.cross_entropy(logits, torch.arange(len(logits)) % 100).backward()
            for _ in range(self.step_count):
                self.optimizer.step()
            self.optimizer.zero_grad()


def build_plain_network(model: str, image_size: tuple[int, ...]) -> nn.Module:
    if model.startswith(TIMM_PREFIX):
        return nn.Sequential(create_timm_model(model, image_size, pretrained=False), nn.LazyLinear(100))
    return nn.Sequential(BACKBONES[model](3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LazyLinear(100))


@contextmanager
def record_forward_passes():
    """Yield a list that receives `(input shape, is_training, requires_grad)` for each forward pass."""
    forward_passes, compute_features = [], Classifier.features

    def record_pass(network, inputs):
        features = compute_features(network, inputs)
        forward_passes.append((inputs.shape, network.training, features.requires_grad))
        return features

    with patch.object(Classifier, "features", record_pass):
        yield forward_passes


def create_filled_learner(method: str = "steady", **settings) -> Learner:
    learner = Learner(method, device="cpu", **settings)
    learner.remember(*make_random_batch(5000))
    learner.learn(*make_random_batch(32))
    return learner


def measure_paper_job(
    data: str = "cifar100", precision: Literal["auto", "bf16", "fp32"] = "auto", batch_count: BatchCount = 20
) -> dict:
    """Time a batch of `soutif2023` in task 10 of 20, against Avalanche and a plain PyTorch loop.

    A batch is three RAR steps on 32 + 32 images with an EMA, then both models on 1,250 validation images.
    """
    from benchmarks.baselines import AvalancheJob, PlainJob  # Avalanche is an optional dependency.

    job = SteadylearnJob(PAPER_TASK_INDEX, data=data, precision=precision)
    baselines = {
        "avalanche": AvalancheJob(*job.baseline_arguments),
        "plain loop": PlainJob(*job.baseline_arguments),
    }
    jobs = {"steadylearn": job, **baselines}
    timings = {name: [] for name in jobs}
    for _ in range(WARMUP_COUNT + batch_count):
        for name, timed_job in jobs.items():
            timings[name].append((time_call(timed_job.train_batch), time_call(timed_job.evaluate_validation)))
    for baseline in baselines.values():
        baseline.assert_image_counts(WARMUP_COUNT + batch_count)

    median_seconds = {
        name: {
            "train": median(train_seconds for train_seconds, _ in timing_pairs[WARMUP_COUNT:]),
            "evaluate": median(evaluation_seconds for _, evaluation_seconds in timing_pairs[WARMUP_COUNT:]),
            "batch": median(map(sum, timing_pairs[WARMUP_COUNT:])),
        }
        for name, timing_pairs in timings.items()
    }
    return {
        "versions": {name: version(name) for name in ("torch", "avalanche-lib")},
        "precision": job.experiment.config.precision,
        "batches": batch_count,
        "median_seconds": median_seconds,
        "speed_up_over": {
            name: {
                phase: seconds / median_seconds["steadylearn"][phase]
                for phase, seconds in median_seconds[name].items()
            }
            for name in baselines
        },
    }


def measure_training(
    data: str = "cifar100", batch_count: BatchCount = 10, methods: str = ",".join(AVALANCHE_METHODS)
) -> dict:
    """Time training without evaluation against Avalanche, in task 2 of `soutif2023`.

    The image counts per batch show where the two implementations do different work.
    """
    from benchmarks.baselines import AvalancheJob  # Avalanche is an optional dependency.

    result = {}
    for method in methods.split(","):
        job = SteadylearnJob(1, data=data, method=method, options=AVALANCHE_METHODS[method])
        baseline = AvalancheJob(*job.baseline_arguments)
        seconds = time_interleaved(
            {"steadylearn": job.train_batch, "avalanche": baseline.train_batch}, batch_count, WARMUP_COUNT
        )
        with record_forward_passes() as forward_passes:
            job.train_batch()
        baseline.image_counts.clear()
        baseline.train_batch()
        image_count = sum(shape[0] for shape, *_ in forward_passes)
        result[method] = {
            "images": {"steadylearn": image_count, "avalanche": baseline.image_counts.total()},
            "seconds": seconds,
            "speed_up": seconds["avalanche"] / seconds["steadylearn"],
        }
    return result


def measure_steps(round_count: RoundCount = 5, cases: str = ",".join(STEP_CASES)) -> dict:
    """Time one optimizer step of each case, METHOD@IMAGE_SIZE@MODEL, against the same passes in a plain loop.

    A step has 10 new and 64 replayed images, or 10 and 10 above 84 pixels. Size and model are optional.
    """
    return {"cases": {case: _measure_step(round_count, *case.split("@")) for case in cases.split(",")}}


def _measure_step(round_count: int, method: str, size_text: str = "32", model: str | None = None) -> dict:
    image_size = int(size_text)
    settings = {"batch_size": 10, "replay_size": 64 if image_size <= 84 else 10, "memory": 400, "passes": 1}
    learner = Learner(
        method, model=model, frozen=False, image_size=image_size, learning_rate=1e-4, device="cpu", **settings
    )
    learner.remember(*make_random_batch(400, image_size, 20))
    learner.end_task()
    images, labels = make_random_batch(10, image_size, 5)
    train_batch = partial(learner.learn, images, labels + 20)
    train_batch()
    with record_forward_passes() as forward_passes:
        train_batch()
    plain_loop = PlainLoop(learner.recipe.model, forward_passes, learner.trainer.method.network_count)
    plain_loop.train_batches()
    timings = [
        (*_time_network_and_total(train_batch), time_call(plain_loop.train_batches))
        for _ in range(round_count)
    ]
    return {
        "seconds": median(total_seconds for _, total_seconds, _ in timings),
        "speed_up": median(plain_seconds / total_seconds for _, total_seconds, plain_seconds in timings),
        "outside_the_network": median(
            1 - network_seconds / total_seconds for network_seconds, total_seconds, _ in timings
        ),
    }


def _time_network_and_total(function) -> tuple[float, float]:
    """Return the seconds that `function` spends in forward and backward passes, and its total seconds."""
    network_seconds = []

    def add_timer(wrapped_function):
        def call_with_timer(*arguments, **keywords):
            results = []
            network_seconds.append(
                time_call(lambda: results.append(wrapped_function(*arguments, **keywords)))
            )
            return results[0]

        return call_with_timer

    with ExitStack() as stack:
        for target, name in (
            (Classifier, "features"),
            (torch.autograd, "backward"),
            (torch.autograd, "grad"),
        ):
            stack.enter_context(patch.object(target, name, add_timer(getattr(target, name))))
        total_seconds = time_call(function)
    return sum(network_seconds), total_seconds


def measure_kernels(
    round_count: RoundCount = 10, cases: str = "steady@wide-cnn,rar@slim-resnet18,rar@resnet18"
) -> dict:
    """Time a training batch of each case, METHOD@MODEL, with each custom CPU kernel enabled and disabled.

    `saved_fraction` is the fraction of the batch time that the kernel saves, or null if it does not apply.
    """
    result = {}
    for case in cases.split(","):
        method, model = case.split("@")
        learners = {"enabled": create_filled_learner(method, model=model)}
        for kernel, installer in KERNEL_INSTALLERS.items():
            with patch(f"steadylearn.engine.cpu_kernels.{installer}"):
                learner = create_filled_learner(method, model=model)
            if _list_layer_types(learner) != _list_layer_types(learners["enabled"]):
                learners[kernel] = learner
        batch = make_random_batch(32)
        seconds = time_interleaved(
            {name: partial(timed_learner.learn, *batch) for name, timed_learner in learners.items()},
            round_count,
        )
        enabled_seconds = seconds.pop("enabled")
        result[case] = {
            "seconds": enabled_seconds,
            "seconds_without": seconds,
            "saved_fraction": dict.fromkeys(KERNEL_INSTALLERS)
            | {
                kernel: 1 - enabled_seconds / disabled_seconds for kernel, disabled_seconds in seconds.items()
            },
        }
    return {"cases": result}


def _list_layer_types(learner: Learner) -> list[type]:
    return list(map(type, learner.trainer.network.modules()))


def measure_overhead(round_count: RoundCount = 20) -> dict:
    """Time a batch of steady with adaptive and fixed augmentation, and of RAR with 0, 1 and 7 averages."""
    learners = {
        "steady": create_filled_learner(),
        "steady, mild": create_filled_learner(options={"augment": "mild"}),
        "rar": create_filled_learner("rar"),
        "rar, no average": create_filled_learner("rar", averages="none"),
        "rar, seven averages": create_filled_learner("rar", averages=SEVEN_AVERAGES),
    }
    batch = make_random_batch(32)
    functions = {name: partial(learner.learn, *batch) for name, learner in learners.items()}
    return {"median_seconds": time_interleaved(functions, round_count, WARMUP_COUNT)}


def measure_calls(parts: str = "learn,predict,average,save,help", max_image_count: int = 10_000) -> dict:
    """Time the library's calls and `--help` against plain PyTorch or another library, in median seconds."""
    round_counts = {
        image_count: round_count
        for image_count, round_count in ROUNDS_BY_IMAGE_COUNT.items()
        if image_count <= max_image_count
    }
    functions = {
        "learn": lambda: {
            image_count: _time_learn(image_count, round_count)
            for image_count, round_count in round_counts.items()
        },
        "predict": lambda: {
            image_count: _time_predict(image_count, round_count)
            for image_count, round_count in round_counts.items()
        },
        "average": _time_average_update,
        "save": _time_save_and_load,
        "help": _time_help,
    }
    return {name: functions[name]() for name in parts.split(",")}


def _time_learn(image_count: int, round_count: int) -> dict:
    """A call with several batches uses `small-cnn` and one pass, to limit the run time."""
    learner = create_filled_learner(**({"model": "small-cnn", "passes": 1} if image_count > 32 else {}))
    images, labels = make_random_batch(image_count)
    with record_forward_passes() as forward_passes:
        learner.learn(images[:32], labels[:32])
    plain_loop = PlainLoop(learner.recipe.model, forward_passes, learner.recipe.passes)
    functions = {
        "steadylearn": partial(learner.learn, images, labels),
        "plain": partial(plain_loop.train_batches, max(1, image_count // 32)),
    }
    return time_interleaved(functions, min(round_count, 7), warmup_count=int(round_count > 1))


def _time_predict(image_count: int, round_count: int) -> dict:
    learner, (images, _) = create_filled_learner(), make_random_batch(image_count)
    network = build_plain_network(learner.recipe.model, (32, 32)).eval()

    @torch.no_grad()
    def predict_plain():
        chunks = torch.from_numpy(images).split(PLAIN_CHUNK_SIZE)
        return [network(chunk.permute(0, 3, 1, 2).contiguous() / 255).argmax(1).tolist() for chunk in chunks]

    functions = {"steadylearn": partial(learner.predict, images), "plain": predict_plain}
    return time_interleaved(functions, round_count, warmup_count=int(round_count > 1))


def _time_average_update() -> dict:
    cases = {
        "1 million": (build_resnet18(3, 20), 200),
        "100 million": (nn.Sequential(*(nn.Linear(1000, 1000) for _ in range(100))), 10),
    }
    result = {}
    for name, (model, round_count) in cases.items():
        torch_average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.99), use_buffers=True)
        functions = {
            "steadylearn": WeightAverage(model, "ema:0.99").update,
            "torch": partial(torch_average.update_parameters, model),
            "timm": partial(ModelEmaV3(model, 0.99).update, model),
        }
        result[name] = time_interleaved(functions, round_count, WARMUP_COUNT)
    return result


def _time_save_and_load() -> dict:
    """The baseline writes and reads the same tensors, but neither calls fsync nor builds a learner."""
    learner = create_filled_learner()
    with TemporaryDirectory() as directory:
        learner_path, state_path = Path(directory, "learner.safetensors"), Path(directory, "state.pt")
        functions = {
            "save": partial(learner.save, learner_path),
            "torch.save": partial(torch.save, learner.state_dict(), state_path),
            "load": partial(Learner.load, learner_path, device="cpu"),
            "torch.load": partial(torch.load, state_path),
        }
        return time_interleaved(functions, 7) | {"megabytes": learner_path.stat().st_size / 1e6}


def _time_help() -> dict:
    empty_command = "import typer; typer.run(lambda name='': None)"
    functions = {
        "steadylearn": partial(measure_process, "-m", "steadylearn", "--help"),
        "an empty Typer command": partial(measure_process, "-c", empty_command, "--help"),
    }
    return time_interleaved(functions, 7)
