"""Writes small recordings and manifests. Each letter is a tone, so a tiny model can learn them."""

import csv
import json

import numpy as np
import soundfile

FORMS = ("csv", "jsonl", "json", "librispeech")


def spoken(text, rate=8000):
    """A tenth of a second for each character: a tone with a pause after it, or silence."""
    time = np.arange(rate // 10) / rate
    envelope = 0.5 * np.sin(np.pi * np.minimum(time / 0.08, 1)) ** 0.5
    sounds = [
        envelope * np.sin(2 * np.pi * (300 + 110 * ((ord(c) - ord("a")) % 29)) * time) * (c != " ")
        for c in text.lower() or " "
    ]
    signal = np.concatenate(sounds)
    return signal + np.random.default_rng(0).normal(0, 0.003, len(signal))


def write_clip(path, text, rate=8000):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, spoken(text, rate), rate, "PCM_16")
    return path


def write_corpus(folder, texts, form="csv", rate=8000):
    """Writes a clip for each text, and returns their manifest in one of `FORMS`."""
    if form == "librispeech":
        chapter, lines = folder / "19" / "198", []
        for number, text in enumerate(texts):
            clip = write_clip(chapter / f"19-198-{number:04}.flac", text, rate)
            lines.append(f"{clip.stem} {text.upper()}\n")
        (chapter / "19-198.trans.txt").write_text("".join(lines), "utf-8")
        return folder
    clips = [(f"wav/{number:04}.wav", text) for number, text in enumerate(texts)]
    sizes = [write_clip(folder / name, text, rate).stat().st_size for name, text in clips]
    manifest = folder / f"manifest.{form}"
    with open(manifest, "w", encoding="utf-8", newline="") as file:
        if form == "csv":
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(["wav_filename", "wav_filesize", "transcript"])
            writer.writerows((n, size, t) for (n, t), size in zip(clips, sizes, strict=True))
        elif form == "jsonl":
            for name, text in clips:
                item = {"audio_filepath": name, "duration": len(text) / 10, "text": text}
                print(json.dumps(item), file=file)
        else:
            items = [{"files": [{"fname": n, "speed": 1}], "transcript": t} for n, t in clips]
            json.dump(items, file, indent=2)
    return manifest
