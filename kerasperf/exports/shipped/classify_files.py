"""Prints each image's class and its probability: `python example.py IMAGE...`"""

import sys
from pathlib import Path

import runtime

predict = runtime.load(Path(__file__).parent)


def classify(data: bytes) -> tuple[str, float]:
    """Takes the bytes of a JPEG, PNG, WebP, BMP or GIF file."""
    found = predict(files=[data])
    return found["classes"][0].decode(), found["probabilities"][0].max()


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


if __name__ == "__main__":
    for path in sys.argv[1:] or sys.exit(__doc__):
        name, probability = classify(Path(path).read_bytes())
        print(printable(path), printable(name), f"{probability:.4f}", sep="\t")
