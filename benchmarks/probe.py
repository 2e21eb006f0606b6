"""The head of a frozen learner, beside cross-validated logistic probes on the same DINOv2 features."""

from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV

from steadylearn import Learner
from steadylearn.data.sources import load_dataset

BACKBONE = "vit_small_patch14_dinov2.lvd142m"
IMAGE_SIZE = 224
# Three CIFAR-100 superclasses. The head was tuned on aquatic mammals, trees, small mammals and insects.
CLASSES = [
    *("aquarium_fish", "flatfish", "ray", "shark", "trout"),
    *("orchid", "poppy", "rose", "sunflower", "tulip"),
    *("baby", "boy", "girl", "man", "woman"),
]
SUPERCLASS_SIZE = 5
KNOWN_CLASS_COUNT = 12
SPLIT_SIZES = {"train": 100, "test": 35}
PHOTO_COUNTS = (1, 5, 20, 100)
APPEARANCE_COUNT = 4
SEEDS = (0, 1, 2)
REJECT_RATE = 0.1
MIN_MEAN_GAIN = 0.02
_PENALTIES = (1e4, 1e3, 1e2, 10, 1, 0.1)
_PROBE_SCORINGS = {"accuracy_probe": "accuracy", "log_loss_probe": "neg_log_loss"}
_CALIBRATION_BIN_COUNT = 15


@torch.inference_mode()
def encode_images(images) -> np.ndarray:
    model = timm.create_model(BACKBONE, pretrained=True, num_classes=0, img_size=IMAGE_SIZE).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[name]).view(3, 1, 1) for name in ("mean", "std"))
    features = []
    for image in images:
        pixels = np.array(Image.fromarray(image).resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC))
        features.append(model((torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255 - mean) / std))
    return torch.cat(features).numpy()


def load_features(data: str, split_name: str, cache_directory: Path) -> np.ndarray:
    """Return the classes x photos x D features of the first photos of each class."""
    path, photo_count = cache_directory / f"benchmark-{split_name}.npy", SPLIT_SIZES[split_name]
    if not path.exists():
        dataset = load_dataset(data)
        split = getattr(dataset, split_name)
        rows = [np.flatnonzero(split.labels == dataset.classes.index(name))[:photo_count] for name in CLASSES]
        cache_directory.mkdir(parents=True, exist_ok=True)
        np.save(
            path, encode_images(split.images[np.concatenate(rows)]).reshape(len(CLASSES), photo_count, -1)
        )
    return np.load(path)


def fit_probes(features, labels) -> dict[str, LogisticRegression]:
    """Select the penalty once by accuracy and once by log loss. One photo per class gets the default."""
    probe, fold_count = LogisticRegression(max_iter=1000), min(5, np.bincount(labels).min())
    if fold_count == 1:
        return dict.fromkeys(_PROBE_SCORINGS, probe.fit(features, labels))
    search = GridSearchCV(probe, {"alpha": _PENALTIES}, scoring=_PROBE_SCORINGS, cv=fold_count, refit=False)
    results = search.fit(features, labels).cv_results_
    parameters = {name: results["params"][results[f"rank_test_{name}"].argmin()] for name in _PROBE_SCORINGS}
    return {
        name: LogisticRegression(max_iter=1000, **parameters[name]).fit(features, labels)
        for name in parameters
    }


def measure_draw(train_features, test_features, unknown_features, appearance_count: int = 1) -> dict:
    """Measure each classifier. Every `appearance_count` consecutive classes get one label."""

    def flatten_classes(features):
        return np.concatenate(features), (np.arange(len(features)) // appearance_count).repeat(
            features.shape[1]
        )

    (features, labels), (known, known_labels) = map(flatten_classes, (train_features, test_features))
    queries = np.concatenate([known, *unknown_features])
    is_unknown = np.arange(len(queries)) >= len(known)

    def score_outputs(probabilities, **novelty_scores) -> dict:
        confidences = probabilities.max(1)
        is_correct = probabilities[~is_unknown].argmax(1) == known_labels
        bins = np.ceil(confidences[~is_unknown] * _CALIBRATION_BIN_COUNT).astype(int)
        gaps = np.bincount(bins, confidences[~is_unknown] - is_correct)
        return {"accuracy": is_correct.mean(), "calibration_error": np.abs(gaps).sum() / len(known)} | {
            f"{name}_auroc": roc_auc_score(is_unknown, scores)
            for name, scores in (novelty_scores | {"confidence": -confidences}).items()
        }

    learner = Learner(model="linear", classes=range(labels.max() + 1), device="cpu")
    learner.learn(features, labels)
    novelty = learner.novelty_score(queries)
    is_rejected = novelty > learner.get_novelty_threshold(REJECT_RATE)
    head_result = score_outputs(learner.predict_proba(queries), novelty=novelty)
    head_result["known_rejected"] = is_rejected[~is_unknown].mean()
    head_result["unknown_rejected"] = is_rejected[is_unknown].mean()
    return {"steadylearn": head_result} | {
        name: score_outputs(
            probe.predict_proba(queries), largest_logit=-probe.decision_function(queries).max(1)
        )
        for name, probe in fit_probes(features, labels).items()
    }


def summarize_draws(draws: list[dict]) -> dict:
    """Average the draws, and add the accuracy gain over the probe with the higher mean accuracy."""
    means = {
        name: {metric: float(np.mean([draw[name][metric] for draw in draws])) for metric in metrics}
        for name, metrics in draws[0].items()
    }
    best_probe = max(_PROBE_SCORINGS, key=lambda name: means[name]["accuracy"])
    gains = [float(draw["steadylearn"]["accuracy"] - draw[best_probe]["accuracy"]) for draw in draws]
    return means | {"gain": float(np.mean(gains)), "gain_by_seed": gains}


def compare_with_probe(cache_directory: Path, data: str = "cifar100") -> dict:
    """Compare accuracy, calibration and novelty detection. Features are cached in CACHE_DIRECTORY.

    Each draw selects 12 of 15 classes and their training photos; the other three are unknown. In
    `unknown_superclass`, the five classes of one superclass are unknown instead.
    """
    train, test = (load_features(data, name, cache_directory) for name in SPLIT_SIZES)

    def measure_case(
        photo_count: int, appearance_count: int = 1, has_unknown_superclass: bool = False
    ) -> dict:
        draws = []
        for seed in SEEDS:
            generator = np.random.default_rng(seed)
            known, unknown = np.split(generator.permutation(len(CLASSES)), [KNOWN_CLASS_COUNT])
            if has_unknown_superclass:
                unknown = np.arange(len(CLASSES)) // SUPERCLASS_SIZE == seed
                known = ~unknown
            photos = generator.permutation(train.shape[1])[: photo_count // appearance_count]
            draws.append(measure_draw(train[known][:, photos], test[known], test[unknown], appearance_count))
        return summarize_draws(draws)

    by_photo_count = {count: measure_case(count) for count in PHOTO_COUNTS}
    several_appearances = {count: measure_case(count, APPEARANCE_COUNT) for count in PHOTO_COUNTS[2:]}
    unknown_superclass = measure_case(20, has_unknown_superclass=True)
    mean_gain = float(np.mean([case["gain"] for case in by_photo_count.values()]))
    cases = [*by_photo_count.values(), *several_appearances.values(), unknown_superclass]
    targets = {
        "never_below_probe": all(case["gain"] >= 0 for case in cases),
        "mean_gain_of_2_points": mean_gain >= MIN_MEAN_GAIN,
        "novelty_above_largest_logit": all(
            case["steadylearn"]["novelty_auroc"] > case[name]["largest_logit_auroc"]
            for case in cases
            for name in _PROBE_SCORINGS
        ),
    }
    return {
        "backbone": BACKBONE,
        "classes": CLASSES,
        "known_classes_per_draw": KNOWN_CLASS_COUNT,
        "test_photos_per_class": test.shape[1],
        "reject_rate": REJECT_RATE,
        "photos_per_class": by_photo_count,
        "several_appearances": several_appearances,
        "unknown_superclass": unknown_superclass,
        "mean_gain": mean_gain,
        "targets": targets,
        "passed": all(targets.values()),
    }
