"""Conventional names of splits, directories and table columns, and the validation of label text."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Literal

from steadylearn.errors import InputError

UNLABELED = "unlabeled"
"""The split of images that have no label, which is never read."""

SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training", "trainval", "trn"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "tst"), "test"),
    **dict.fromkeys(("holdout", "heldout"), "val"),
}
_UNLABELED_WORDS = frozenset(
    ("pred", "predict", "prediction", "predictions", "unlabeled", "unlabelled", "inference", "unsup")
)
# Words that describe how files are stored, and so name neither a class nor a data set.
_GENERIC_WORD_PATTERN = re.compile(
    r"(image|img|photo|picture|pic|file|dataset|set|mask|thumbnail|label|annotation|split|part|batch)s?"
    r"|data|dir|folder|raw|resized|jpe?g|png|meta|metadata|lists?|csv|tsv|txt|jsonl?"
)
_SPLIT_QUALIFIERS = frozenset(("all", "public", "private", "single", "to", "for", "and"))
_COMPOUND_SPLIT_PATTERN = re.compile(
    r"(train|test|val)(?:ing|id|idation)?(?:set|data|images|imgs|list|labels)"
)
_DEFINITE_SPLIT_PREFIXES = ("train", "trn", "val", "test", "tst", "hold", "held")
_DERIVED_IMAGE_PATTERN = re.compile(r"(mask|thumbnail|thumb|segmentation)s?")
_LABEL_STEM_PATTERN = re.compile(r"labels|anno(s|tations)|groundtruth|^label$")

type ColumnRole = Literal["path", "label", "split"]

# Patterns for normalized column names, in decreasing order of priority.
_COLUMN_PATTERNS: dict[ColumnRole, tuple[str, ...]] = {
    "path": (
        "path",
        "(file|image|img|imagefile|photo|relative|rel|full)?paths?",
        "(image|img|photo)?file(name)?s?|fnames?|(image|img|photo)name",
        "(image|img|photo|picture)s?|(image|img)ur[il]",
        "(image|img|photo|file)id",
        "name|id|idcode",
    ),
    "label": (
        "label",
        "labels|labelname|class|classes|classname|classlabel|category|categories|categoryname|target|choices?",
        "labelid|classid|categoryid|classindex|tags?|species|breed|diagnosis|dx|groundtruth",
    ),
    "split": ("split", "set|subset|partition|usage|dataset|datasplit|splitname|phase"),
}


def tokenize_name(name: str) -> list[str]:
    """Return the lowercase words of `name`, without digits: "TrainSet_v2" gives train and set."""
    normalized_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name)).lower()
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<![^\W_])v\d+", "", normalized_name))


def find_split_word(name: str) -> str | None:
    """Return the split that any word of `name` denotes, or None if there is none or several.

    "train_val" denotes the training split.
    """
    splits = {split for word in tokenize_name(name) if (split := _parse_split_word(word))}
    if splits == {"train", "val"}:
        return "train"
    return splits.pop() if len(splits) == 1 else None


@lru_cache(maxsize=4096)
def parse_split_name(name: str) -> str | None:
    """Return the split if all other tokens of `name` are generic words or qualifiers.

    "training_set" is a split, and "train_station" is not.
    """
    return find_split_word(name) if _SPLIT_QUALIFIERS.issuperset(get_specific_words(name)) else None


def get_specific_words(name: str) -> list[str]:
    """Return the words of `name` that are neither generic nor a split."""
    return [
        word
        for word in tokenize_name(name)
        if not _parse_split_word(word) and not _GENERIC_WORD_PATTERN.fullmatch(word)
    ]


def is_generic_name(name: str) -> bool:
    """Return True for a name such as "images" or "raw-data"."""
    return bool(tokenize_name(name)) and not get_specific_words(name) and not find_split_word(name)


def is_conventional_file_name(stem: str) -> bool:
    """Return True for the name of a label file such as "labels", "metadata" or "train"."""
    return bool(tokenize_name(stem)) and not get_specific_words(stem) and not re.search(r"\d", stem)


def has_label_stem(name: str) -> bool:
    """Return True for a file name such as "imagelabels.mat" or "cars_annos.mat", but not a class list."""
    stem = normalize_column_name(name.partition(".")[0])
    return bool(_LABEL_STEM_PATTERN.search(stem)) and "class" not in stem


def is_derived_image_name(name: str) -> bool:
    """Return True for a directory name such as "masks" or "lung_masks"."""
    return any(map(_DERIVED_IMAGE_PATTERN.fullmatch, tokenize_name(name)))


def has_definite_split_word(name: str) -> bool:
    """Return False for "dev", "eval" and "pred", which are also common abbreviations of other words."""
    return any(
        _parse_split_word(word) and word.startswith(_DEFINITE_SPLIT_PREFIXES) for word in tokenize_name(name)
    )


def match_split_names(names: Iterable[str], parent_name: str = "") -> dict[str, str]:
    """Return the split of each of the sibling `names` that denotes one.

    That includes `seg_train` next to `seg_test` and `cat_test` in `cat`, but not `train_station` next to
    `test_tube`.
    """
    splits = {name: split for name in names if (split := find_split_word(name))}
    splits_by_words: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for name, split in splits.items():
        splits_by_words[tuple(get_specific_words(name))].add(split)
    return {
        name: split
        for name, split in splits.items()
        if parse_split_name(name)
        or len(splits_by_words[tuple(get_specific_words(name))]) > 1
        or (get_specific_words(name) == tokenize_name(parent_name) and has_definite_split_word(name))
    }


def _parse_split_word(word: str) -> str | None:
    if compound_match := _COMPOUND_SPLIT_PATTERN.fullmatch(word):
        return compound_match[1]
    return UNLABELED if word in _UNLABELED_WORDS else SPLIT_ALIASES.get(word)


def select_train_and_test[Item](splits: Mapping[str, list[Item]]) -> dict[str, list[Item]]:
    """Return the train and test splits. The validation split replaces a missing or empty test split."""
    return {"train": splits.get("train", []), "test": splits.get("test") or splits.get("val", [])}


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def match_columns(role: ColumnRole, header: Iterable[str]) -> list[int]:
    """Return the indices of the columns whose names have the highest priority for `role`."""
    names = [normalize_column_name(name) for name in header]
    for pattern in _COLUMN_PATTERNS[role]:
        if indices := [index for index, name in enumerate(names) if re.fullmatch(pattern, name)]:
            return indices
    return []


def describe_column_option(role: ColumnRole) -> str:
    return f"--{role}-column ({role}_column in Python and in a run's settings)"


class LabelValidator:
    """Normalizes the labels of one data set and rejects two that differ only in letter case."""

    def __init__(self) -> None:
        self._first_occurrences: dict[str, tuple[str, str | Path]] = {}

    def normalize_label(self, text: str, origin: str | Path) -> str:
        # macOS stores directory names in decomposed form (NFD).
        label = unicodedata.normalize("NFC", text.strip())
        if not label:
            raise InputError(f"There is no label in {origin}.")
        if re.search("[\ud800-\udfff]", label):  # Python maps undecodable bytes to surrogates.
            raise InputError(f"The name of {str(origin)!a} is not UTF-8. Rename it.")
        first_label, first_origin = self._first_occurrences.setdefault(label.casefold(), (label, origin))
        if first_label != label:
            raise InputError(
                f"The labels {first_label!r} ({first_origin}) and {label!r} ({origin}) differ only in "
                "letter case. Use one spelling if they are one class, or rename one of them."
            )
        return label
