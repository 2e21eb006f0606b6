"""Mapping 16-bit values to 8-bit levels, with one curve for all images of a learner or data set."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Intensities = NDArray[np.uint16]
IntensityWindow = tuple[int, int]
"""The (start, stop) of the 16-bit values that get the most contrast."""

FULL_WINDOW = (0, 1 << 16)

_VALUES_PER_IMAGE = 256
_RANGE_PERCENTILES = (2, 98)
# At this width, each value in the window has its own level.
_MIN_WINDOW_WIDTH = 128
# A wider range has at least 64 levels on the linear scale, which is also how 8-bit copies are scaled.
_MAX_STRETCHED_SPAN = 1 << 14
_8_TO_16_BIT_FACTOR = 257


def sample_intensities(samples: NDArray[np.uint16]) -> Intensities:
    """Return a fixed random subset of the color values of an H x W x C image."""
    colors = samples[..., :3]
    if colors.size <= _VALUES_PER_IMAGE:
        return colors.flatten()
    return colors.flat[np.random.default_rng(0).integers(colors.size, size=_VALUES_PER_IMAGE)]


def compute_intensity_range(intensities: Intensities) -> tuple[int, int]:
    """Return the minimum and maximum without outliers, such as hot pixels."""
    low, high = np.percentile(intensities, _RANGE_PERCENTILES, method="nearest")
    return int(low), int(high)


def infer_intensity_window(image_intensities: Sequence[Intensities]) -> IntensityWindow:
    """Return the window for a set of images, from one result of `sample_intensities` per image."""
    intensities = np.concatenate(image_intensities)
    low, high = compute_intensity_range(intensities)
    if low == high:  # Constant images show the magnitude of the values, but not their range.
        low, high = 0, 2 * high
    elif not (intensities % _8_TO_16_BIT_FACTOR).any():
        return FULL_WINDOW
    if high - low > _MAX_STRETCHED_SPAN:
        return FULL_WINDOW
    width = max(_MIN_WINDOW_WIDTH, high - low + 1)
    start = min(max(0, (low + high + 1 - width) // 2), FULL_WINDOW[1] - width)
    return start, start + width


@lru_cache(maxsize=16)
def build_level_table(window: IntensityWindow) -> NDArray[np.uint8]:
    """Return the 8-bit level of each 16-bit value. `FULL_WINDOW` gives the high byte.

    Half of the levels are spread linearly over `window`. The others prevent clipping: a quarter follow the
    logarithm of the distance from `window`, and a quarter are spread linearly over all 16 bits.
    """
    values, (start, stop) = np.arange(*FULL_WINDOW), window
    fractions = values / len(values)
    if window != FULL_WINDOW:
        offsets = (values - start) / (stop - start)
        logarithms = np.arcsinh(offsets - 0.5)
        fractions = (
            2 * offsets.clip(0, 1) + (logarithms - logarithms[0]) / np.ptp(logarithms) + fractions
        ) / 4
    return (256 * fractions).astype(np.uint8)
