"""A reduced model of each task, and generated data to train it on within seconds."""

import contextlib
import dataclasses
import json
import random
from unittest import mock

from kerasperf.models import registry

# The stored runs were made with these shapes, so they must stay as they are.
SHAPES = {
    "resnet20": {"depths": (1,)},
    "transformer_tiny": {"width": 16, "hidden_width": 32, "heads": 2, "depth": 1},
    "jasper_tiny": {"blocks": ((3, 8, 0.2), (3, 8, 0.2, 2))},
}
FLAGS = {
    "classification": "--model=resnet20 --image_size=8 --batch_size=4 --mixup=0.2",
    "translation": "--model=transformer_tiny --vocabulary_size=40 --batch_tokens=64 --beam_size=1",
    "speech": "--model=jasper_tiny --batch_size=2 --time_masks=1 --frequency_masks=1",
}
_WORDS = ["red", "dog", "cat", "runs", "here"]


@contextlib.contextmanager
def reduced_models():
    entries = {n: dataclasses.replace(registry.MODELS[n], shape=s) for n, s in SHAPES.items()}
    with mock.patch.dict(registry.MODELS, entries):
        yield


def write_data(task, folder, examples=24):
    """Returns the flags of `task`'s run on new data in `folder`."""
    chance = random.Random(0)
    folder.mkdir(parents=True)
    if task == "classification":
        import image_files

        image_files.make_folders(folder, 2, examples // 2, 8, 1)
    elif task == "translation":
        lines = [chance.choices(_WORDS, k=chance.randint(1, 9)) for _ in range(2 * examples)]
        (folder / "text.en").write_text("".join(" ".join(line) + "\n" for line in lines))
        (folder / "text.de").write_text("".join(" ".join(line).upper() + "\n" for line in lines))
    else:
        import audio_files

        texts = [" ".join(chance.choices(_WORDS, k=1 + n % 2)) for n in range(examples // 2)]
        audio_files.write_corpus(folder, texts)
    return [*FLAGS[task].split(), *data_flags(task, folder)]


def data_flags(task, folder, split="train"):
    return {
        "classification": [f"--data_dir={folder}"],
        "translation": [f"--{split}_source={folder}/text.en", f"--{split}_target={folder}/text.de"],
        "speech": [f"--{split}_manifest={folder}/manifest.csv"],
    }[task]


def logged_steps(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if "step" in line]
