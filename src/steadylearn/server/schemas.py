"""The bodies of responses. Labels and ids are always strings, also where the learner holds integers."""

from pydantic import BaseModel


class _Response(BaseModel, use_attribute_docstrings=True):
    pass


class RankedLabel(_Response):
    label: str
    probability: float


class Prediction(_Response):
    label: str | None
    """The most probable label, or null if the learner has no classes."""
    unknown: bool
    """Whether the image is too unlike the learned examples to trust the label."""
    top: list[RankedLabel]
    """The most probable labels, in descending order."""


class PredictResponse(_Response):
    predictions: list[Prediction]
    """One entry per image, in order."""


class LearnResponse(_Response):
    ids: list[str]
    """The id of each image, in order."""
    added: int
    relabeled: int
    unchanged: int


class RelabelResponse(_Response):
    relabeled: int


class ForgetResponse(_Response):
    forgotten: int
    """The number of stored examples that were removed."""


class FindResponse(_Response):
    ids: list[list[str]]
    """For each image, the ids of the stored examples that have its content."""


class ClassSummary(_Response):
    label: str
    example_count: int
    """The number of stored examples. A trained network stores only its replay memory."""


class ClassesResponse(_Response):
    name: str
    """The learner's file name."""
    classes: list[ClassSummary]


class SuspectedError(_Response):
    id: str
    label: str
    suggested_label: str
    score: float
    """Higher is more suspect."""
    file_name: str | None
    """The name of the photo, if a command learned it from a file."""


class LabelErrorsResponse(_Response):
    label_errors: list[SuspectedError]
    """The most suspect first."""


class HealthResponse(_Response):
    status: str


class ErrorResponse(_Response):
    detail: str
    """The cause. This is the body of a response with an error status."""
