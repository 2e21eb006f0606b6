"""The named data sets: their sizes, download locations and classes."""

import re
from dataclasses import dataclass, field

BUNDLED_DATASET_NAME = "fashion-mnist-mini"

_CIFAR_BASE_URL = "https://www.cs.toronto.edu/~kriz"
_FASHION_MNIST_BASE_URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"


@dataclass(frozen=True)
class Benchmark:
    class_count: int
    shape: tuple[int, int, int]
    split_sizes: tuple[int, int] | None = None
    """The numbers of training and test images in a complete copy."""
    repository: str | None = None
    """The data set ID on the Hugging Face Hub."""
    original_files: dict[str, str] = field(default_factory=dict)
    """The MD5 checksum of each file that the authors publish, by URL."""


BENCHMARKS = {
    "cifar10": Benchmark(
        10,
        (32, 32, 3),
        (50_000, 10_000),
        "uoft-cs/cifar10",
        {f"{_CIFAR_BASE_URL}/cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"},
    ),
    "cifar100": Benchmark(
        100,
        (32, 32, 3),
        (50_000, 10_000),
        "uoft-cs/cifar100",
        {f"{_CIFAR_BASE_URL}/cifar-100-binary.tar.gz": "03b5dce01913d631647c71ecec9e9cb8"},
    ),
    "fashion-mnist": Benchmark(
        10,
        (28, 28, 1),
        (60_000, 10_000),
        "zalando-datasets/fashion_mnist",
        {
            f"{_FASHION_MNIST_BASE_URL}/train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            f"{_FASHION_MNIST_BASE_URL}/train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            f"{_FASHION_MNIST_BASE_URL}/t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            f"{_FASHION_MNIST_BASE_URL}/t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
    ),
    "tiny-imagenet": Benchmark(
        200,
        (64, 64, 3),
        (100_000, 10_000),
        "zh-plus/tiny-imagenet",
        {"http://cs231n.stanford.edu/tiny-imagenet-200.zip": "90528d7ca1a48142e341f4ef8d21d0de"},
    ),
    "mini-imagenet": Benchmark(100, (84, 84, 3), (50_000, 10_000), "timm/mini-imagenet"),
    "imagenet100-cmc": Benchmark(100, (224, 224, 3), (126_689, 5_000), "clane9/imagenet-100"),
    "imagenet100-first": Benchmark(100, (224, 224, 3)),
}
DATASET_NAMES = (BUNDLED_DATASET_NAME, *BENCHMARKS)

# The class lists below are in label order. ImageNet classes are WordNet IDs.
FASHION_MNIST_CLASSES = (
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
)  # fmt: skip

# Ravi and Larochelle's classes, in the order of Soutif-Cormerais et al. (2023).
_MINI_IMAGENET_IDS = """
    n02110341 n01930112 n04509417 n04067472 n04515003 n02120079 n03924679 n02687172 n03075370 n07747607
    n09246464 n02457408 n04418357 n03535780 n04435653 n03207743 n04251144 n03062245 n02174001 n07613480
    n03998194 n02074367 n04146614 n04243546 n03854065 n03838899 n02871525 n03544143 n02108089 n13133613
    n03676483 n03337140 n03272010 n01770081 n09256479 n02091244 n02116738 n04275548 n03773504 n02606052
    n03146219 n04149813 n07697537 n02823428 n02089867 n03017168 n01704323 n01532829 n03047690 n03775546
    n01843383 n02971356 n13054560 n02108551 n02101006 n03417042 n04612504 n01558993 n04522168 n02795169
    n06794110 n01855672 n04258138 n02110063 n07584110 n02091831 n03584254 n03888605 n02113712 n03980874
    n02219486 n02138441 n02165456 n02108915 n03770439 n01981276 n03220513 n02099601 n02747177 n01749939
    n03476684 n02105505 n02950826 n04389033 n03347037 n02966193 n03127925 n03400231 n04296562 n03527444
    n04443257 n02443484 n02114548 n04604644 n01910747 n04596742 n02111277 n03908618 n02129165 n02981792
"""
MINI_IMAGENET_CLASSES = tuple(_MINI_IMAGENET_IDS.split())

# Tian, Krishnan and Isola, "Contrastive Multiview Coding": imagenet100.txt in github.com/HobbitLong/CMC.
_IMAGENET100_CMC_IDS = """
    n02869837 n01749939 n02488291 n02107142 n13037406 n02091831 n04517823 n04589890 n03062245 n01773797
    n01735189 n07831146 n07753275 n03085013 n04485082 n02105505 n01983481 n02788148 n03530642 n04435653
    n02086910 n02859443 n13040303 n03594734 n02085620 n02099849 n01558993 n04493381 n02109047 n04111531
    n02877765 n04429376 n02009229 n01978455 n02106550 n01820546 n01692333 n07714571 n02974003 n02114855
    n03785016 n03764736 n03775546 n02087046 n07836838 n04099969 n04592741 n03891251 n02701002 n03379051
    n02259212 n07715103 n03947888 n04026417 n02326432 n03637318 n01980166 n02113799 n02086240 n03903868
    n02483362 n04127249 n02089973 n03017168 n02093428 n02804414 n02396427 n04418357 n02172182 n01729322
    n02113978 n03787032 n02089867 n02119022 n03777754 n04238763 n02231487 n03032252 n02138441 n02104029
    n03837869 n03494278 n04136333 n03794056 n03492542 n02018207 n04067472 n03930630 n03584829 n02123045
    n04229816 n02100583 n03642806 n04336792 n03259280 n02116738 n02108089 n03424325 n01855672 n02090622
"""
IMAGENET100_CMC_CLASSES = tuple(_IMAGENET100_CMC_IDS.split())

# The first and the 100th of ImageNet-1k's sorted WordNet IDs (tench and goose).
IMAGENET100_FIRST_RANGE = ("n01440764", "n01855672")

# Class names in the Hugging Face Hub copies, mapped to the names in the original archives.
HUB_CLASS_RENAMES = {
    "cifar100": {"cra": "crab"},
    "fashion-mnist": {"T - shirt / top": "T-shirt/top"},
    "tiny-imagenet": {
        "n02666347": "n02666196", "n03373237": "n02190166", "n04465666": "n04465501",
        "n04598010": "n04597913", "n07056680": "n04067472", "n07646821": "n01855672",
        "n07647870": "n03250847", "n07657664": "n07579787", "n07975909": "n02206856",
        "n08496334": "n02730930", "n08620881": "n03976657", "n08742578": "n02085620",
        "n12520864": "n02906734", "n13001041": "n07734744", "n13652335": "n03804744",
        "n13652994": "n02999410", "n13719102": "n01945685", "n14991210": "n07747607",
    },
}  # fmt: skip


def find_dataset_name(text: str) -> str | None:
    """Return the data set name that `text` contains, ignoring case and punctuation (CIFAR-10 is cifar10)."""
    for name in DATASET_NAMES:
        # The lookahead keeps cifar10 from matching cifar100.
        pattern = _normalize_name(name) + (r"(?!\d)" if name[-1].isdigit() else "")
        if re.search(pattern, _normalize_name(text)):
            return name
    return None


def _normalize_name(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())
