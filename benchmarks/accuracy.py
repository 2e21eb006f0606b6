"""Accuracy of the default method, of frozen backbones and of bf16 inference."""

import json
import shutil
import subprocess
import sys
from copy import deepcopy
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Literal
from unittest.mock import patch

import numpy as np
import onnxruntime
import torch
from PIL import Image
from torch import nn

from benchmarks.common import time_call
from steadylearn import Learner
from steadylearn.data.catalog import BUNDLED_DATASET_NAME
from steadylearn.data.own import open_examples
from steadylearn.data.sources import load_dataset
from steadylearn.engine import Snapshot
from steadylearn.evaluation.scores import curves
from steadylearn.experiment.config import load_config
from steadylearn.experiment.experiment import load_run_dataset
from steadylearn.experiment.folder import RunFolder
from steadylearn.experiment.run import run_seeds
from steadylearn.methods.steady import TEACHER
from steadylearn.networks import BACKBONES, ConvNorm, PoolingStage, build_wide_cnn, to_pixels

PROTOCOL = {"method": "steady", "first_classes": 20, "tasks": 5, "memory": 400, "class_order": "shuffled"}
FIXED_EMAS = ["ema:0.9", "ema:0.99", "ema:0.995", "ema:0.999"]
RAR_SETTINGS = {"method": "rar", "optimizer": "adamw", "weight_decay": 0.05, "averages": ["ema:0.99"]}
ABLATION_CASES = {
    "steady": {"averages": [TEACHER, "ema:0.99"]},
    "no-whitening": {"model": "unwhitened"},
    "relu": {"model": "with-relu"},
    "slim-resnet18": {"model": "slim-resnet18"},
    "adamw": {"optimizer": "adamw"},
    "no-adjustment": {"options": {"adjustment": 0}},
    "no-distillation": {"options": {"weight": 0}},
    "mild": {"options": {"augment": "mild"}},
    "crop": {"options": {"augment": "crop"}},
    "3-passes": {"passes": 3},
    **{f"rar-adamw-{rate}": RAR_SETTINGS | {"learning_rate": rate} for rate in (0.0003, 0.001, 0.003)},
}
HORIZON_CASES = {
    **{f"{task_count}-tasks": {"tasks": task_count} for task_count in (2, 5, 20)},
    "blurry": {"blur": 500},
    "iid": {"tasks": 1},
}
# Fashion-MNIST classes that are new or rare in the same run. Similar classes are in different folds.
FOLDS = ((0, 4, 5), (2, 3, 7), (1, 6, 8, 9))
LAG_WINDOW_SIZE = 20
DEFAULT_BACKBONE = "timm/resnet18.a1_in1k"
CLASSES_PER_CALL = 5
SHRINKAGE_STRENGTHS = (1e-4, 1e-3, 1e-2, 0.03, 0.1, 0.3, 1, 3, 10)


def compute_accuracy(predictions, labels) -> float:
    return float(np.mean(np.asarray(predictions) == np.asarray(labels)))


def evaluate_steady(
    part: Literal["ablation", "horizons"],
    data: str = "cifar100",
    cases: str = "",
    seeds: str = "",
    out: Path = Path("runs/steady"),
) -> dict:
    """Run steady on 20 classes of CIFAR-100 with a memory of 400. Finished runs in `--out` are reused.

    `ablation` removes one component at a time, and reports validation accuracy. `horizons` compares the
    default predictor with the best fixed EMA on five streams, and fails if it is over 1.5 points lower.
    """
    BACKBONES.update({"unwhitened": _build_unwhitened_cnn, "with-relu": _build_relu_cnn})
    summarize_runs, all_cases, default_seeds, settings = {
        "ablation": (
            _summarize_ablation,
            ABLATION_CASES,
            "100",
            {"validation": 0.2, "eval_every": 0, "averages": []},
        ),
        "horizons": (_summarize_horizons, HORIZON_CASES, "0,1,2", {"eval_every": 10, "averages": FIXED_EMAS}),
    }[part]
    seed_list, result = [int(seed) for seed in (seeds or default_seeds).split(",")], {}
    for case in cases.split(",") if cases else all_cases:
        config = load_config("soutif2023", data=data, ema_warmup=0, **PROTOCOL | settings | all_cases[case])
        runs = [next(run_seeds(config.with_seed(seed), 1, out / part / case)) for seed in seed_list]
        result[case] = summarize_runs(runs)
    passed = part == "ablation" or all(
        scores["steady"] >= max(scores[name] for name in FIXED_EMAS) - 0.015
        for metrics in result.values()
        for scores in metrics.values()
    )
    return {"seeds": seed_list, **result, "passed": passed}


def _build_unwhitened_cnn(channel_count: int) -> nn.Module:
    return nn.Sequential(PoolingStage(channel_count, 64), *build_wide_cnn(channel_count)[2:])


def _build_relu_cnn(channel_count: int) -> nn.Module:
    network = build_wide_cnn(channel_count)
    for layer in network.modules():
        if isinstance(layer, ConvNorm):
            layer.activation = "relu"
    return network


def _summarize_ablation(runs: list[RunFolder]) -> dict:
    """Return each predictor's final validation accuracy, and its mean over the task ends."""
    traces = [run.trace() for run in runs]
    return {
        name: {key: mean(getattr(curves(trace, name), key)[-1] for trace in traces) for key in ("acc", "aaa")}
        for name in traces[0].predictors
    }


def _summarize_horizons(runs: list[RunFolder]) -> dict:
    summaries = [run.summary()["models"] for run in runs]
    return {
        metric: {name: mean(summary[name][metric] for summary in summaries) for name in summaries[0]}
        for metric in ("acc", "aaa")
    }


def evaluate_small_data(seed: int = 0, parts: str = "lag,new,rare,calls", validation: bool = False) -> dict:
    """Evaluate the default learner early in a stream and with few images, on the bundled Fashion-MNIST.

    `--validation` evaluates on a fifth of the training images instead of the test images.
    """
    benchmark = SmallDataBenchmark(seed, validation)
    functions = {
        "lag": benchmark.evaluate_lag,
        "new": benchmark.evaluate_new_classes,
        "rare": benchmark.evaluate_rare_classes,
        "calls": benchmark.evaluate_call_sizes,
    }
    result = {name: functions[name]() for name in parts.split(",")}
    return result | {"passed": all(part["passed"] for part in result.values())}


class SmallDataBenchmark:
    def __init__(self, seed: int, use_validation: bool) -> None:
        dataset, self.seed = load_dataset(BUNDLED_DATASET_NAME), seed
        shuffled_indices = np.random.default_rng(seed).permutation(len(dataset.train.labels))
        self.images, self.labels = (
            dataset.train.images[shuffled_indices],
            dataset.train.labels[shuffled_indices],
        )
        self.test_images, self.test_labels = np.asarray(dataset.test.images), dataset.test.labels
        if use_validation:
            self.test_images, self.images = np.split(self.images, [len(shuffled_indices) // 5])
            self.test_labels, self.labels = np.split(self.labels, [len(shuffled_indices) // 5])
        self.class_tasks = np.random.default_rng(seed).permutation(10) // 2

    def evaluate_lag(self) -> dict:
        """Compare the default predictor with the live model over 5 tasks, in sliding windows of batches."""
        learner, stream, accuracy_gaps = Learner(seed=self.seed), self._sort_by_task(None), []
        for start in range(0, len(stream), 32):
            self._train_learner(stream[start : start + 32], learner=learner)
            default_accuracy, live_accuracy = (
                self._score_learner(learner, learner.classes, name, 300) for name in (None, "live")
            )
            accuracy_gaps.append(default_accuracy - live_accuracy)
        window_gaps = np.convolve(accuracy_gaps, np.ones(LAG_WINDOW_SIZE) / LAG_WINDOW_SIZE, "valid")
        passing_fraction = float(np.mean(window_gaps >= -0.02))
        return {
            "windows_within": passing_fraction,
            "worst": window_gaps.min(),
            "mean": mean(accuracy_gaps),
            "passed": passing_fraction >= 0.95,
        }

    def evaluate_new_classes(self) -> dict:
        """Measure each class's recall immediately after one call with its first 30 images."""
        recalls, accuracy_changes, ablated_recalls = {}, {}, {}
        for fold in FOLDS:
            base_learner = self._train_learner(
                self._find_indices([base_label for base_label in range(10) if base_label not in fold])[:2000]
            )
            for label in fold:
                updated_learner = self._train_learner(
                    self._find_indices([label])[:30], learner=deepcopy(base_learner)
                )
                with patch("steadylearn.methods.steady._NEW_CLASS_TIME_CONSTANT", 1e-9):
                    ablated_recalls[label] = self._score_learner(deepcopy(updated_learner), [label])
                recalls[label] = self._score_learner(updated_learner, [label])
                old_accuracy, new_accuracy = (
                    self._score_learner(evaluated_learner, updated_learner.classes)
                    for evaluated_learner in (base_learner, updated_learner)
                )
                accuracy_changes[label] = new_accuracy - old_accuracy
        return {
            "recall": recalls,
            "change_in_accuracy": accuracy_changes,
            "recall_without_new_class_rule": ablated_recalls,
            "passed": min(recalls.values()) >= 0.5 and min(accuracy_changes.values()) >= 0,
        }

    def evaluate_rare_classes(self) -> dict:
        """Compare each class's recall at 1/20 of the other classes' frequency and in a balanced stream."""
        all_indices = np.arange(len(self.labels))
        balanced_learner, recalls = self._train_learner(all_indices), {}
        for fold in FOLDS:
            rare_indices = np.concatenate([self._find_indices([label])[10::20] for label in fold])
            learner = self._train_learner(np.union1d(all_indices[~np.isin(self.labels, fold)], rare_indices))
            for label in fold:
                recalls[label] = [
                    self._score_learner(evaluated_learner, [label])
                    for evaluated_learner in (learner, balanced_learner)
                ]
        passed = all(rare_recall >= balanced_recall / 2 for rare_recall, balanced_recall in recalls.values())
        return {"recall_rare_and_balanced": recalls, "passed": passed}

    def evaluate_call_sizes(self) -> dict:
        """Compare calls of 1 image with calls of 32 images, over 5 tasks."""
        stream = self._sort_by_task(1600)
        single_image_accuracy, batched_accuracy = (
            self._score_learner(self._train_learner(stream, call_size)) for call_size in (1, 32)
        )
        return {
            "calls_of_1": single_image_accuracy,
            "calls_of_32": batched_accuracy,
            "passed": abs(single_image_accuracy - batched_accuracy) <= 0.03,
        }

    def _find_indices(self, classes):
        return np.flatnonzero(np.isin(self.labels, classes))

    def _sort_by_task(self, image_count: int | None):
        return np.argsort(self.class_tasks[self.labels[:image_count]], kind="stable")

    def _train_learner(self, stream, call_size: int = 32, learner: Learner | None = None) -> Learner:
        learner = learner or Learner(seed=self.seed)
        for start in range(0, len(stream), call_size):
            indices = stream[start : start + call_size]
            learner.learn(self.images[indices], self.labels[indices])
        return learner

    def _score_learner(self, learner: Learner, classes=range(10), predictor=None, max_count=None) -> float:
        indices = np.flatnonzero(np.isin(self.test_labels, classes))[:max_count]
        predictions = learner.predict(self.test_images[indices], using=predictor)
        return compute_accuracy(predictions, self.test_labels[indices])


def evaluate_custom_images(directory: Path, backbone: str = DEFAULT_BACKBONE) -> dict:
    """Learn DIRECTORY/train five classes at a time with the CLI, and evaluate on DIRECTORY/test.

    Fails if the accuracy is over 3 points below an offline logistic regression on the same frozen features,
    or if ONNX Runtime and `predict` disagree on a label.
    """
    class_directories = sorted((directory / "train").iterdir())
    with TemporaryDirectory() as temporary_directory:
        model_path, onnx_path = Path(temporary_directory, "learner"), Path(temporary_directory, "model.onnx")
        learn_seconds = []
        for start in range(0, len(class_directories), CLASSES_PER_CALL):
            call_directory = Path(temporary_directory, str(start))
            for class_directory in class_directories[start : start + CLASSES_PER_CALL]:
                shutil.copytree(class_directory, call_directory / class_directory.name)
            learn_seconds.append(
                time_call(_run_cli, "learn", model_path, call_directory, "--backbone", backbone)
            )
        lines = _run_cli("predict", model_path, directory / "test", "--format", "jsonl").splitlines()
        _run_cli("export", model_path, onnx_path)
        learner, session = Learner.load(model_path, device="cpu"), onnxruntime.InferenceSession(onnx_path)

    rows = list(map(json.loads, lines))
    predictions = [row["label"] for row in rows]
    images = (np.asarray(Image.open(row["path"]).convert("RGB"))[None] for row in rows)
    onnx_predictions = [session.run(["labels"], {"images": image})[0][0] for image in images]
    onnx_match_count = int(np.equal(onnx_predictions, predictions).sum())
    accuracy = compute_accuracy(predictions, [Path(row["path"]).parent.name for row in rows])

    train_paths, train_labels = _read_split(directory / "train", learner.classes)
    test_paths, test_labels = _read_split(directory / "test", learner.classes)
    features, test_inputs = learner.features(train_paths), learner.preprocess(test_paths)
    is_validation = torch.arange(len(train_labels)) % 5 == 0
    torch.manual_seed(0)

    def score_penalty(penalty: float) -> float:
        probe = _fit_linear_probe(features[~is_validation], train_labels[~is_validation], penalty)
        return compute_accuracy(probe(features[is_validation]).argmax(1), train_labels[is_validation])

    penalty = max((1e-4, 3e-4, 1e-3, 3e-3, 1e-2), key=score_penalty)
    probe = _fit_linear_probe(features, train_labels, penalty)
    probe_accuracy = compute_accuracy(probe(learner.features(test_inputs)).argmax(1), test_labels)
    return {
        "precision": learner.recipe.precision,
        "accuracy": accuracy,
        "mean_confidence": mean(row["confidence"] for row in rows),
        "by_predictor": {
            name: compute_accuracy(learner.logits(test_inputs, using=name).argmax(1), test_labels)
            for name in learner.predictors
        },
        "offline_probe": {"accuracy": probe_accuracy, "penalty": penalty},
        "test_photos": len(rows),
        "same_label_in_onnx": onnx_match_count,
        "seconds_per_learn_command": learn_seconds,
        "passed": accuracy >= probe_accuracy - 0.03 and onnx_match_count == len(rows),
    }


def _run_cli(*arguments) -> str:
    command = [sys.executable, "-m", "steadylearn", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def _read_split(directory: Path, classes: list):
    """Return the image paths in `directory`, and their labels as indices into `classes`."""
    paths, labels = zip(*open_examples(directory), strict=True)
    return paths, torch.tensor(list(map(classes.index, labels)))


def _fit_linear_probe(features, labels, penalty: float) -> nn.Module:
    probe = nn.Linear(features.shape[1], int(labels.max()) + 1)
    optimizer = torch.optim.LBFGS(probe.parameters(), max_iter=500, line_search_fn="strong_wolfe")

    def compute_loss():
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(probe(features), labels) + penalty * probe.weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return probe


def evaluate_frozen_heads(directory: Path, backbone: str = DEFAULT_BACKBONE) -> dict:
    """Compare the default on frozen features with LDA and ridge regression that are tuned on DIRECTORY/test.

    Fails if the default is over 0.5 points below either, or if three class orders differ by over 1 point.
    """
    classes = sorted(set(open_examples(directory / "train").labels))
    train_paths, train_labels = _read_split(directory / "train", classes)
    test_paths, test_labels = _read_split(directory / "test", classes)
    encoder = Learner(model=backbone, device="cpu")
    encoder.remember(train_paths[:1], train_labels[:1])
    features, test_features = encoder.features(train_paths), encoder.features(test_paths)

    best_accuracies = {}
    for name, logits in _compute_closed_form_logits(features, train_labels, test_features):
        best_accuracies[name] = max(
            best_accuracies.get(name, 0), compute_accuracy(logits.argmax(1), test_labels)
        )
    accuracies = []
    for seed in range(3):
        learner = Learner(model="linear", device="cpu", seed=seed)
        class_order = torch.from_numpy(np.random.default_rng(seed).permutation(len(classes)))
        for task_classes in class_order.split(CLASSES_PER_CALL):
            mask = torch.isin(train_labels, task_classes)
            learner.learn(features[mask], train_labels[mask])
        accuracies.append(compute_accuracy(learner.predict(test_features), test_labels))
    return {
        "precision": encoder.recipe.precision,
        "default_by_order": accuracies,
        "best_in_hindsight": best_accuracies,
        "test_photos": len(test_labels),
        "passed": min(accuracies) >= max(max(best_accuracies.values()) - 0.005, max(accuracies) - 0.01),
    }


def _compute_closed_form_logits(features, labels, test_features):
    """Yield `(name, test logits)` of LDA and of ridge regression, for each shrinkage strength."""
    feature_mean = features.mean(0)
    features, test_features = features.double() - feature_mean, test_features.double() - feature_mean
    one_hot = nn.functional.one_hot(labels).double()
    class_means = one_hot.T @ features / one_hot.sum(0)[:, None]

    def solve_weights(samples, strength):
        covariance = samples.T @ samples / len(samples)
        covariance.diagonal().add_(strength * covariance.diagonal().mean())
        return torch.linalg.solve(covariance, class_means.T)

    for strength in SHRINKAGE_STRENGTHS:
        weights = solve_weights(features - class_means[labels], strength)
        yield "lda", test_features @ weights - (class_means * weights.T).sum(1) / 2
        yield "ridge", test_features @ solve_weights(features, strength)


@torch.no_grad()
def compare_precisions(run_directory: Path) -> dict:
    """Compare bf16 inference with the unfused fp32 network, on the test set of a finished run."""
    run = RunFolder(run_directory)
    dataset = load_run_dataset(load_config(run.config_file))
    learner = Learner.load(run.learner_file, device="cpu")
    test_class_names = np.array(dataset.classes)[dataset.test.labels]
    is_learned = np.isin(test_class_names, learner.classes)
    images = torch.tensor(dataset.test.images[is_learned])
    labels = list(map(learner.classes.index, test_class_names[is_learned]))
    averaged_networks = {name: average.model for name, average in learner.trainer.averages.items()}
    result = {}
    for name, network in {"live": learner.trainer.network, **averaged_networks}.items():
        fp32_predictions = torch.cat(
            [network.eval()(to_pixels(chunk)) for chunk in images.split(128)]
        ).argmax(1)
        bf16_predictions = Snapshot(network, "bf16").compute_logits(images).argmax(1)
        result[name] = {
            "accuracy": {
                "fp32": compute_accuracy(fp32_predictions, labels),
                "bf16": compute_accuracy(bf16_predictions, labels),
            },
            "agreement": compute_accuracy(bf16_predictions, fp32_predictions),
        }
    return result
