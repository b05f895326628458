"""Log-mel and spectrogram features."""

import dataclasses
import functools
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kerasperf.data.speech.audio import MAX_RATE, MIN_RATE
from kerasperf.runtime.errors import InputError, check_choice, check_count

_SCALES = ("slaney", "htk", "linear")
_MAX_FFT = 8192
_MAX_FRAME_RATE = 1000
_BLOCK_FRAMES = 256  # whose spectra stay in the cache


@dataclasses.dataclass(frozen=True)
class Features:
    """Turns a clip into a row of log powers for each frame, with mean 0 and variance 1.

    The defaults are Jasper's. `Features.named` gives each published model's.

    Attributes:
        size: The values in a row.
        scale: "slaney" for librosa's mel filters, "htk" for python_speech_features', or "linear"
            for the lowest bins of the FFT.
        rate: The samples in a second, to which clips are resampled.
        window, hop, fft: The samples in a frame, between frames, and in the FFT.
        hann: Whether the window is a symmetric Hann window, or else a rectangle.
        centred: Whether frame n is centred on sample n * hop, or else starts there.
        preemphasis: The share of the previous sample that is taken from each.
        dither: The standard deviation of noise that is added, where the clip's peak is 1.
        floor: Is added to each power, so that silence has a logarithm.
        per_feature: Whether each column is normalised on its own, or else the clip as a whole.
    """

    size: int = 64
    scale: str = "slaney"
    rate: int = 16_000
    window: int = 320
    hop: int = 160
    fft: int = 512
    hann: bool = True
    centred: bool = True
    preemphasis: float = 0.97
    dither: float = 1e-5
    floor: float = 1e-20
    per_feature: bool = True

    def __post_init__(self) -> None:
        check_choice("scale", self.scale, _SCALES)
        for name in ("hann", "centred", "per_feature"):
            check_choice(name, getattr(self, name), (True, False))
        for name in ("size", "rate", "window", "hop", "fft"):
            check_count(name, getattr(self, name))
        for name, low, high in [
            ("rate", MIN_RATE, MAX_RATE),
            ("fft", 2, _MAX_FFT),
            ("window", 2, self.fft),
            ("hop", self.rate / _MAX_FRAME_RATE, self.window),
            ("size", 1, self.fft // 2 + 1),
            ("preemphasis", 0, 1),
            ("dither", 0, 1),
            ("floor", 1e-37, 1),
        ]:
            value = getattr(self, name)
            if not isinstance(value, int | float) or not low <= value <= high:
                raise InputError(f"`{name}` must be from {low:g} to {high:g}. Received: {value!r}.")

    @classmethod
    def named(cls, name: str) -> "Features":
        """The features of jasper, wave2letter, deepspeech2_small or deepspeech2_large."""
        check_choice("features", name, RECIPES)
        return cls(**RECIPES[name])

    @property
    def frame_seconds(self) -> float:
        return self.hop / self.rate

    def frames(self, samples: Any) -> Any:
        """The rows that so many samples give: at least one. Takes a number or an array."""
        if self.centred:
            return 1 + samples // self.hop
        return 1 + np.maximum(0, -((self.window - samples) // self.hop))

    def __call__(self, signal: np.ndarray, chance: np.random.Generator | None = None) -> np.ndarray:
        """The float32 features of one channel sampled at `rate`.

        Without `chance` the dither is always the same, so a clip always has the same features.
        """
        signal = to_unit_peak(signal if len(signal) else np.zeros(1, np.float32))
        if self.dither:
            signal += white_noise(len(signal), self.dither, chance or np.random.default_rng(0))
        if self.preemphasis:
            signal[1:] -= np.float32(self.preemphasis) * signal[:-1]
        values = np.log(self._powers(signal) + np.float32(self.floor))
        axis = 0 if self.per_feature else None
        values -= values.mean(axis, np.float64)  # exact, so that what is constant becomes 0
        values /= np.maximum(np.sqrt(np.square(values).mean(axis)), 1e-5)
        return np.asarray(values)

    def mel_filters(self) -> np.ndarray:
        """(size, bins of the FFT): each bin's weight in each value, unless the scale is linear."""
        return (_slaney_bank if self.scale == "slaney" else _htk_bank)(self)

    def _powers(self, signal: np.ndarray) -> np.ndarray:
        count = int(self.frames(len(signal)))
        if self.centred:
            signal = np.pad(signal, (self.window // 2, (self.window + 1) // 2), "reflect")
        else:
            signal = np.pad(signal, (0, (count - 1) * self.hop + self.window - len(signal)))
        frames = sliding_window_view(signal, self.window)[:: self.hop]
        powers = np.empty((count, self.size), np.float32)
        padded = np.zeros((min(count, _BLOCK_FRAMES), self.fft), np.float32)
        for start in range(0, count, _BLOCK_FRAMES):
            block = frames[start : start + _BLOCK_FRAMES]
            np.multiply(block, self._taper, out=padded[: len(block), : self.window])
            # Without a norm, NumPy computes in float64. The taper makes up for this one.
            spectra = np.fft.rfft(padded[: len(block)], norm="forward")
            power = np.square(spectra.real) + np.square(spectra.imag)
            if self.scale != "linear":
                # A matrix product would wake BLAS's threads, which spin on the model's cores.
                bins, weights, starts = self._filters
                power = np.add.reduceat(power.take(bins, axis=1) * weights, starts, axis=1)
            powers[start : start + _BLOCK_FRAMES] = power[:, : self.size]
        return powers

    @functools.cached_property
    def _taper(self) -> np.ndarray:
        shape = np.hanning(self.window) if self.hann else np.ones(self.window)
        return (shape * self.fft).astype(np.float32)

    @functools.cached_property
    def _filters(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The bins and weights of all mel filters in a row, and where each filter starts."""
        bank = self.mel_filters()
        used = bank > 0
        used[~used.any(axis=1), 0] = True  # `reduceat` needs a term for a filter between two bins
        filters, bins = np.nonzero(used)
        return bins, bank[used].astype(np.float32), np.searchsorted(filters, np.arange(self.size))


_WHOLE_CLIP = {"centred": False, "dither": 0.0, "per_feature": False}
_SPECTROGRAM = {**_WHOLE_CLIP, "scale": "linear", "fft": 320, "preemphasis": 0.0, "floor": 3.2e-28}
# The floors are python_speech_features', whose powers are divided by the FFT's length.
RECIPES: dict[str, dict[str, Any]] = {
    "jasper": {},
    "wave2letter": {**_WHOLE_CLIP, "scale": "htk", "hann": False, "floor": 512 * 2.0**-52},
    "deepspeech2_small": {**_SPECTROGRAM, "size": 96},
    "deepspeech2_large": {**_SPECTROGRAM, "size": 160},
}


def to_unit_peak(signal: np.ndarray) -> np.ndarray:
    """A float32 copy whose loudest sample is almost 1. Silence stays silent."""
    signal = np.asarray(signal, np.float32)
    return np.asarray(signal / (np.abs(signal).max(initial=0) + np.float32(1e-5)))


def white_noise(samples: int, deviation: float, chance: np.random.Generator) -> np.ndarray:
    """Uniform, which is quicker to draw than normal, and has the same spectrum."""
    return (chance.random(samples, np.float32) - np.float32(0.5)) * np.float32(deviation * 12**0.5)


def _slaney_bank(features: Features) -> np.ndarray:
    """Triangles of equal area, on a scale that is linear to 1 kHz and logarithmic above."""
    step, top = np.log(6.4) / 27, features.rate / 2
    top_mel = 15 + np.log(top / 1000) / step if top > 1000 else top * 15 / 1000
    mels = np.linspace(0, top_mel, features.size + 2)
    edges = np.where(mels > 15, 1000 * np.exp(step * (mels - 15)), mels * 1000 / 15)
    hertz = np.fft.rfftfreq(features.fft, 1 / features.rate)
    corners = sliding_window_view(edges, 3)
    return np.array([np.interp(hertz, c, [0, 2 / (c[2] - c[0]), 0]) for c in corners])


def _htk_bank(features: Features) -> np.ndarray:
    """Triangles of equal height, with their corners rounded down to bins."""
    edges = 700 * (np.geomspace(1, 1 + features.rate / 2 / 700, features.size + 2) - 1)
    corners = sliding_window_view(np.floor(edges * (features.fft + 1) / features.rate), 3)
    low, peak, high = corners.T[..., None]
    bins = np.arange(features.fft // 2 + 1)
    rising = (bins - low) / np.maximum(peak - low, 1)
    falling = (high - bins) / np.maximum(high - peak, 1)
    return np.asarray(np.maximum(0, np.where(bins < peak, rising, falling)))
