"""How fast does one core open a speech manifest and turn its clips into training batches?

python experiments/speech_input.py --manifest=train.csv --plot=speech_input.png
"""

import time

import presenting
from absl import app, flags

from kerasperf.data import speech
from kerasperf.data.speech.batches import count_frames
from kerasperf.data.speech.features import RECIPES

MANIFEST = flags.DEFINE_string("manifest", None, "The recordings.", required=True)
STEPS = flags.DEFINE_integer("steps", 40, "Batches of 32 clips to time.", lower_bound=1)
_RATE = "seconds of audio a second"


def main(_: list[str]) -> None:
    start = time.perf_counter()
    clips = speech.Recordings(MANIFEST.value)
    print(f"{len(clips) / (time.perf_counter() - start):,.0f} headers checked a second\n")
    rows = []
    for name in RECIPES:
        for speed in (0.0, 0.1):
            features = speech.Features.named(name)
            augmentation = speech.Augmentation.named(name, speed=speed)
            batches = speech.SpeechBatches(
                clips,
                features,
                speech.Alphabet(),
                batch_size=32,
                stride=2,
                augmentation=augmentation,
            )
            start = time.perf_counter()
            counts = [count_frames([batches.batch(step)]) for step in range(STEPS.value)]
            seconds = time.perf_counter() - start
            real, computed, _clips = map(sum, zip(*counts, strict=True))
            rate = real * features.frame_seconds / seconds
            case = {"features": name, "speed perturbation": f"{speed:.0%}"}
            rows.append({**case, _RATE: rate, "padding": 1 - real / computed})
    presenting.table("Speech input", rows, {_RATE: ",.0f", "padding": ".0%"})
    presenting.plot("Speech input", rows, "features", _RATE, series="speed perturbation")


if __name__ == "__main__":
    app.run(main)
