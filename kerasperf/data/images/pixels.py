"""Decodes with Pillow what TensorFlow's decoders refuse or would get wrong."""

import contextlib
import io
import re

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from kerasperf.data.images.broken import BrokenImage

MAX_PIXELS = 80_000_000  # under the size at which Pillow begins to warn
MAX_BYTES = 256 * 2**20
# Pillow knows more, but some of those run other programs on the file.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|BM....\0\0\0\0|GIF8[79]a|II\*\0|MM\0\*|P[1-6]\s+[\d#]"
    rb"|....ftypavi[fs]",
    re.DOTALL,
)
SIGNATURE_BYTES = 16
_TOO_MANY_PIXELS = f"over the limit of {MAX_PIXELS:,} pixels"


def looks_like_image(head: bytes) -> bool:
    """Whether a file that begins with `head` is in a format that `decode` reads."""
    return _SIGNATURE.match(head) is not None


def check_bytes(count: int) -> None:
    """Raises `BrokenImage` if an image cannot, or may not, take `count` bytes."""
    if count == 0:
        raise BrokenImage("it is empty")
    if count > MAX_BYTES:
        raise BrokenImage(f"its {count:,} bytes are over the limit of {MAX_BYTES // 2**20} MiB")


def decode(data: bytes, enough: int) -> np.ndarray:
    """Returns upright 8-bit RGB pixels. A JPEG may be shrunk, to sides no less than `enough`."""
    check_bytes(len(data))
    try:
        Image.init()
        known = [name for name in _FORMATS if name in Image.OPEN]
        with Image.open(io.BytesIO(data), formats=known) as image:
            if image.width * image.height > MAX_PIXELS:
                raise BrokenImage(f"{image.width} x {image.height} is {_TOO_MANY_PIXELS}")
            image.draft(None, (enough, enough))
            image.load()
            with contextlib.suppress(Exception):  # damaged metadata does not spoil the pixels
                ImageOps.exif_transpose(image, in_place=True)
            return _rgb(image)
    except BrokenImage:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise BrokenImage(f"it is {_TOO_MANY_PIXELS}") from None
    except UnidentifiedImageError:
        if looks_like_image(data):
            raise BrokenImage("its header is damaged or cut short") from None
        raise BrokenImage(f"it is not an image in a known format ({', '.join(known)})") from None
    except Exception as error:  # Pillow's decoders raise many types on bad data
        raise BrokenImage(f"it cannot be decoded ({error})") from None


def _rgb(image: Image.Image) -> np.ndarray:
    image.info.pop("transparency", None)
    # Pillow's own conversion would clip these to 255 instead of scaling them.
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "F":
        values = np.nan_to_num(np.asarray(image)).clip(0, 1)
        image = Image.fromarray(np.rint(values * 255).astype(np.uint8))
    return np.asarray(image.convert("RGB"))
