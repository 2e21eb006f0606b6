"""Repeated augmented rehearsal (Zhang et al., 2022), with the crop and flip of Soutif-Cormerais et al."""

from steadylearn.augment import Pipeline
from steadylearn.methods.er import ER


class RAR(ER):
    """Repeated augmented rehearsal: `ER` with a new random crop and flip of every image at each pass.

    Examples:
        >>> RAR(padding=4).options.augment
        'crop'
    """

    class Options(ER.Options):
        augment: Pipeline = "crop"
