"""Random changes to training clips."""

import dataclasses

import numpy as np

from kerasperf.data.speech.features import RECIPES, to_unit_peak, white_noise
from kerasperf.runtime.errors import InputError, check_choice, check_count

MAX_SPEED = 0.5
MAX_MASKS = 100


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """What may happen to a clip each time that it is trained on. By default, nothing.

    Attributes:
        speed: The most by which resampling changes the length, as a share.
        continuous: Whether the change is uniform in that range, or else either end or none.
        noise_db: The range of the level of white noise, in decibels from the clip's peak.
        time_masks, frequency_masks: How many stretches of frames, and bands, are set to 0.
        time_mask_width, frequency_mask_width: The widest of them. The narrowest is empty.
    """

    speed: float = 0.0
    continuous: bool = False
    noise_db: tuple[float, float] | None = None
    time_masks: int = 0
    frequency_masks: int = 0
    time_mask_width: int = 6
    frequency_mask_width: int = 6

    def __post_init__(self) -> None:
        if not 0 <= self.speed <= MAX_SPEED:
            raise InputError(
                f"Speed perturbation must be from 0 to {MAX_SPEED}. Received: {self.speed!r}."
            )
        noise = self.noise_db
        if noise is not None and not (len(noise) == 2 and -200 <= noise[0] <= noise[1] <= 0):
            raise InputError(
                f"`noise_db` must be (low, high), within -200 to 0. Received: {noise!r}."
            )
        for name in ("time_masks", "frequency_masks", "time_mask_width", "frequency_mask_width"):
            check_count(name, getattr(self, name), 0)
        if (masks := max(self.time_masks, self.frequency_masks)) > MAX_MASKS:
            raise InputError(f"A clip may have {MAX_MASKS} masks of a kind. Received: {masks}.")

    @classmethod
    def named(
        cls, name: str, *, speed: float = 0.0, time_masks: int = 0, frequency_masks: int = 0
    ) -> "Augmentation":
        """The kind that goes with `Features.named(name)`.

        DeepSpeech2's speed perturbation is continuous, and comes with faint noise.
        """
        check_choice("features", name, RECIPES)
        continuous = name.startswith("deepspeech2") and speed > 0
        noise_db = (-90.0, -60.0) if continuous else None
        return cls(speed, continuous, noise_db, time_masks, frequency_masks)

    def stretch(self, chance: np.random.Generator) -> float:
        """The factor for a clip's length."""
        side = chance.uniform(-1, 1) if self.continuous else chance.integers(-1, 2)
        return 1 + self.speed * float(side)

    def add_noise(self, signal: np.ndarray, chance: np.random.Generator) -> np.ndarray:
        if self.noise_db is None:
            return signal
        level = 10 ** (chance.uniform(*self.noise_db) / 20)
        return to_unit_peak(signal) + white_noise(len(signal), level, chance)

    def mask(self, features: np.ndarray, chance: np.random.Generator) -> None:
        """Sets parts of one clip's features to their mean, in place."""
        for rows, count, widest in (
            (features, self.time_masks, self.time_mask_width),
            (features.T, self.frequency_masks, self.frequency_mask_width),
        ):
            for _ in range(count):
                width = chance.integers(min(widest, len(rows)) + 1)
                start = chance.integers(len(rows) - width + 1)
                rows[start : start + width] = 0
