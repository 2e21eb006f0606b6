"""The job of Soutif-Cormerais et al. (2023), implemented with Avalanche and with plain PyTorch."""

from collections import Counter

import numpy as np
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.benchmarks.utils import _make_taskaware_classification_dataset
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.models import SlimResNet18
from avalanche.training.plugins import EvaluationPlugin, MIRPlugin, ReplayPlugin
from avalanche.training.storage_policy import ClassBalancedBuffer
from avalanche.training.supervised import DER, ER_ACE, Naive
from PIL import Image
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torchvision import transforms

EVALUATION_BATCH_SIZE = 64


class BaselineJob:
    """Counts the images that it processes, to verify that all implementations have the same workload."""

    def __init__(self, config, dataset) -> None:
        self.config = config
        self.device = torch.device(config.device)
        self.model = SlimResNet18(len(dataset.classes)).to(self.device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=config.learning_rate)
        self.average = AveragedModel(self.model, multi_avg_fn=get_ema_multi_avg_fn(0.99), use_buffers=True)
        self.augmentation = transforms.Compose(
            [transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip()]
        )
        self.normalization = transforms.Normalize(config.mean, config.std)
        self.image_counts = Counter()
        for model in (self.model, self.average.module):
            # Avalanche's MIR deep-copies the model. With a bound method as the hook, it would copy `self`.
            model.register_forward_pre_hook(lambda *arguments: self._count_images(*arguments))

    def assert_image_counts(self, batch_count: int) -> None:
        expected_counts = {"trained": batch_count * 3 * 64, "evaluated": batch_count * 2 * 1250}
        if self.image_counts != expected_counts:
            raise AssertionError(f"{type(self).__name__}: {self.image_counts=}, expected {expected_counts}")

    def _count_images(self, model, inputs) -> None:
        self.image_counts["trained" if model.training else "evaluated"] += len(inputs[0])


class PlainJob(BaselineJob):
    """Eager fp32 PyTorch on tensors that stay on the device."""

    def __init__(self, config, dataset, tasks) -> None:
        super().__init__(config, dataset)

        def read_examples(indices):
            pixels = torch.from_numpy(dataset.train.images[indices]).permute(0, 3, 1, 2).contiguous() / 255
            return pixels.to(self.device), torch.from_numpy(dataset.train.labels[indices]).to(self.device)

        past_indices = np.concatenate([task.stream for task in tasks[:-1]])
        self.memory = read_examples(
            np.random.default_rng(0).choice(past_indices, config.memory, replace=False)
        )
        self.seen_count = len(past_indices)
        self.batches = zip(
            *(tensor.split(config.batch_size) for tensor in read_examples(tasks[-1].stream)), strict=True
        )
        pixels, labels = read_examples(np.concatenate([task.validation for task in tasks]))
        self.validation_data = (
            self.normalization(pixels).split(EVALUATION_BATCH_SIZE),
            labels.split(EVALUATION_BATCH_SIZE),
        )

    def train_batch(self) -> None:
        pixels, labels = next(self.batches)
        stored_pixels, stored_labels = self.memory
        self.model.train()
        for indices in torch.randperm(self.config.memory).split(self.config.replay_size)[
            : self.config.passes
        ]:
            views = torch.stack(
                [self.augmentation(image) for image in torch.cat([pixels, stored_pixels[indices]])]
            )
            logits = self.model(self.normalization(views))
            self.optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, torch.cat([labels, stored_labels[indices]])).backward()
            self.optimizer.step()
            self.average.update_parameters(self.model)
        for image, label in zip(pixels, labels, strict=True):
            self.seen_count += 1
            if (slot_index := int(torch.randint(self.seen_count, ()))) < self.config.memory:
                stored_pixels[slot_index], stored_labels[slot_index] = image, label

    @torch.no_grad()
    def evaluate_validation(self) -> None:
        for model in (self.model.eval(), self.average.module.eval()):
            sum(
                int((model(inputs).argmax(1) == labels).sum())
                for inputs, labels in zip(*self.validation_data, strict=True)
            )


class _PilDataset(torch.utils.data.Dataset):
    """Returns PIL images, like torchvision's CIFAR-100."""

    def __init__(self, split, indices) -> None:
        self.images = split.images[indices]
        self.targets = split.labels[indices].tolist()

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index):
        return Image.fromarray(self.images[index]), self.targets[index]


class _AveragePlugin(SupervisedPlugin):
    def __init__(self, average) -> None:
        super().__init__()
        self.average = average

    def after_update(self, strategy, **kwargs) -> None:
        self.average.update_parameters(strategy.model)


class AvalancheJob(BaselineJob):
    """Uses Avalanche's online stream, strategies and evaluation, without loggers."""

    def __init__(self, config, dataset, tasks) -> None:
        super().__init__(config, dataset)
        eval_transform = transforms.Compose([transforms.ToTensor(), self.normalization])
        is_augmented = config.method in ("rar", "der++")
        train_transform = (
            transforms.Compose([self.augmentation, eval_transform]) if is_augmented else eval_transform
        )

        def create_dataset(indices):
            transform_groups = {"train": (train_transform, None), "eval": (eval_transform, None)}
            images = _PilDataset(dataset.train, indices)
            # The replay buffer adds a task label to its items, so the stream must have one too.
            return _make_taskaware_classification_dataset(
                images, transform_groups=transform_groups, task_labels=0
            )

        benchmark = benchmark_from_datasets(
            train=[create_dataset(task.stream) for task in tasks],
            valid=[create_dataset(task.validation) for task in tasks],
        )
        self.validation_data = benchmark.valid_stream
        *past_experiences, current_experience = benchmark.train_stream
        self.batches = iter(
            split_online_stream([current_experience], config.batch_size, shuffle=False, drop_last=True)
        )
        self.averaged_strategy = self._create_strategy(Naive, self.average.module, [])
        self.live_strategy, buffer = self._create_method()
        for experience in past_experiences:
            buffer.post_adapt(self.live_strategy, experience)
        self.image_counts.clear()

    def _create_method(self):
        config, plugins = self.config, [_AveragePlugin(self.average)]
        size_settings = {"mem_size": config.memory, "batch_size_mem": config.replay_size}
        if strategy_class := {"er-ace": ER_ACE, "der++": DER}.get(config.method):
            strategy = self._create_strategy(strategy_class, self.model, plugins, **size_settings)
            return strategy, strategy.storage_policy
        if config.method == "mir":
            replay_plugin = MIRPlugin(subsample=config.options["candidates"], **size_settings)
        else:
            buffer = ClassBalancedBuffer(config.memory)
            replay_plugin = ReplayPlugin(batch_size=config.batch_size, storage_policy=buffer, **size_settings)
        return self._create_strategy(
            Naive, self.model, [replay_plugin, *plugins]
        ), replay_plugin.storage_policy

    def _create_strategy(self, strategy_class, model, plugins, **settings):
        return strategy_class(
            model=model,
            optimizer=self.optimizer,
            criterion=torch.nn.CrossEntropyLoss(),
            train_mb_size=self.config.batch_size,
            train_epochs=self.config.passes,
            eval_mb_size=EVALUATION_BATCH_SIZE,
            plugins=plugins,
            device=self.device,
            evaluator=EvaluationPlugin(accuracy_metrics(experience=True, stream=True), loggers=[]),
            **settings,
        )

    def train_batch(self) -> None:
        self.live_strategy.train(next(self.batches), eval_streams=[])

    def evaluate_validation(self) -> None:
        self.live_strategy.eval(self.validation_data)
        self.averaged_strategy.eval(self.validation_data)
