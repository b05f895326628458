"""Prints each image's class and its probability: `python example.py IMAGE...`"""

import contextlib
import io
import json
import sys
from pathlib import Path

import numpy as np
import runtime
from PIL import Image, ImageOps

FOLDER = Path(__file__).parent
LEAST_SIDE = json.loads((FOLDER / "assets.extra/export.json").read_bytes())["least_side"]
predict = runtime.load(FOLDER)


def decode(data: bytes) -> np.ndarray:
    """Upright 8-bit RGB pixels, of any size: the model crops, resizes and normalises them."""
    formats = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
    image: Image.Image = Image.open(io.BytesIO(data), formats=formats)
    image.draft(None, (LEAST_SIDE, LEAST_SIDE))  # a large JPEG is shrunk as it is decoded
    image.load()
    for unused in ("transparency", "xmp", "XML:com.adobe.xmp"):  # only EXIF turns an image
        image.info.pop(unused, None)
    with contextlib.suppress(Exception):  # damaged EXIF does not spoil the pixels
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode[0] in "IF":  # grey in 16 bits or as floats, which `convert` would clip
        grey = np.nan_to_num(np.asarray(image))
        grey = np.rint(grey * 255) if image.mode == "F" else grey // 256
        image = Image.fromarray(grey.clip(0, 255).astype(np.uint8))
    return np.asarray(image.convert("RGB"))


def classify(data: bytes) -> tuple[str, float]:
    """Takes the bytes of an image file."""
    found = predict(pixels=decode(data)[None])
    name = found["classes"][0]  # LiteRT gives bytes
    return name if isinstance(name, str) else name.decode(), found["probabilities"][0].max()


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


if __name__ == "__main__":
    for path in sys.argv[1:] or sys.exit(__doc__):
        name, probability = classify(Path(path).read_bytes())
        print(printable(path), printable(name), f"{probability:.4f}", sep="\t")
