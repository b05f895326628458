"""Every kind of file that people have, against the pixels that were saved into it."""

import struct
import zlib

import numpy as np
import pytest
from image_files import encode
from PIL import Image

from kerasperf import InputError
from kerasperf.data.images import ImageTransform, images_to_predict, pixels

SIZE = 48
# The turn that leaves the stored pixels needing each EXIF orientation.
STORED_AS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    6: Image.Transpose.ROTATE_90,
    8: Image.Transpose.ROTATE_270,
}


def exif(orientation, endian=">"):
    tags = Image.Exif()
    tags.endian = endian
    tags[0x0112] = orientation
    return tags.tobytes()


def ordinary(image):
    """File name: (content, the image that it shows)."""
    grey, palette, bits = image.convert("L"), image.quantize(), image.convert("1")
    alpha = image.copy()
    alpha.putalpha(128)
    return {
        "plain.jpg": (encode(image, quality=95), image),
        "progressive.JPG": (encode(image, quality=95, progressive=True), image),
        "upright.jpg": (encode(image, quality=95, exif=exif(1)), image),
        "grey.jpeg": (encode(grey, quality=95), grey),
        "no suffix": (encode(image, quality=95), image),
        "png.JPEG": (encode(image, "PNG"), image),
        "grey.png": (encode(grey, "PNG"), grey),
        "bits.png": (encode(bits, "PNG"), bits),
        "palette.png": (encode(palette, "PNG"), palette),
        "clear palette.png": (encode(palette, "PNG", transparency=0), palette),
        "alpha.png": (encode(alpha, "PNG"), image),
        "grey alpha.png": (encode(alpha.convert("LA"), "PNG"), grey),
        "deep.png": (encode(np.uint16(grey) * 257, "PNG"), grey),
    }


def unusual(image):
    grey, palette = image.convert("L"), image.quantize()
    made = {
        "cmyk.jpg": (encode(image.convert("CMYK"), quality=95), image),
        "trailer.jpg": (encode(image, quality=95) + b"a phone's trailer", image),
        "a.bmp": (encode(image, "BMP"), image),
        "webp.jpg": (encode(image, "WEBP", lossless=True), image),
        "a.gif": (encode(palette, "GIF", save_all=True, append_images=[grey]), palette),
        "a.ppm": (encode(image, "PPM"), image),
        "a.TIFF": (encode(image, "TIFF"), image),
        "deep.tif": (encode(np.uint16(grey) * 257, "TIFF"), grey),
        "float.tif": (encode(np.float32(grey) / 255, "TIFF"), grey),
        "turned.png": (encode(image.transpose(STORED_AS[6]), "PNG", exif=exif(6)), image),
        "turned.tif": (encode(image.transpose(STORED_AS[6]), "TIFF", exif=exif(6)), image),
    }
    for (orientation, turn), endian in zip(STORED_AS.items(), "<><>", strict=True):
        data = encode(image.transpose(turn), quality=95, exif=exif(orientation, endian))
        made[f"turned {orientation}.jpg"] = (data, image)
    return made


def png_of_size(width, height):
    data = encode(np.zeros((4, 4), np.uint8), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def broken(image):
    """File name: (content, part of the cause)."""
    jpeg, png = encode(image), encode(image, "PNG")
    frame = jpeg.index(b"\xff\xc0") + 5
    return {
        "empty.jpg": (b"", "empty"),
        "byte.jpg": (b"\xff", "not an image"),
        "page.jpg": (b"<html>404 Not Found</html>", "not an image"),
        "cut.jpg": (jpeg[:-40], "truncated"),
        "no header.jpg": (jpeg[:4] + b"\0" * 200 + jpeg[-2:], "header"),
        "cut.png": (png[: len(png) // 2], "truncated"),
        "scrambled.png": (png[:60] + b"\xff" * 200 + png[260:], "cannot be decoded"),
        "vast.jpg": (jpeg[:frame] + b"\x27\x10" * 2 + jpeg[frame + 4 :], "80,000,000 pixels"),
        "vast.png": (png_of_size(9000, 9000), "9000 x 9000 is over the limit"),
        "bomb.png": (png_of_size(100_000, 100_000), "80,000,000 pixels"),
    }


@pytest.fixture(scope="module")
def outcome(tmp_path_factory, picture, raw, write):
    """For each file name, its image and error; and the contents that Python had to decode."""
    root = tmp_path_factory.mktemp("kinds")
    image = picture(SIZE, SIZE)
    for name, (data, _) in (ordinary(image) | unusual(image) | broken(image)).items():
        write(root / name, data)
    with open(root / "huge.jpg", "wb") as file:
        file.truncate(pixels.MAX_BYTES + 1)
    (root / "dangling.jpg").symlink_to("nowhere")
    in_python = []
    decode = pixels.decode
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pixels, "decode", lambda data, n: in_python.append(data) or decode(data, n))
        batches = list(images_to_predict(root, raw(SIZE), 7))
    rows = [row for batch in batches for row in zip(*batch, strict=True)]
    assert [path for path, _, _ in rows] == sorted(map(str, root.iterdir()))
    return {path.split("/")[-1]: (image, error) for path, image, error in rows}, in_python


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_every_kind_gives_its_pixels(outcome, picture):
    image = picture(SIZE, SIZE)
    for name, (data, shown) in (ordinary(image) | unusual(image)).items():
        found, error = outcome[0][name]
        assert error is None, name
        difference = np.abs(found - np.float32(shown.convert("RGB"))).mean()
        assert difference <= (4 if data.startswith(b"\xff\xd8") else 0), name


def test_ordinary_files_stay_out_of_python(outcome, picture):
    image = picture(SIZE, SIZE)
    assert [name for name, (data, _) in ordinary(image).items() if data in outcome[1]] == []
    assert all(data in outcome[1] for data, _ in unusual(image).values())


def test_a_broken_file_gets_its_cause(outcome, picture):
    causes = {name: cause for name, (_, cause) in broken(picture(SIZE, SIZE)).items()}
    causes |= {"huge.jpg": "limit of 256 MiB", "dangling.jpg": "cannot be opened"}
    for name, cause in causes.items():
        assert cause in (outcome[0][name][1] or ""), name


def test_the_evaluation_view_is_pillows(tmp_path, picture, write):
    transform = ImageTransform(32, data_format="channels_first")
    # The middle four are decoded at full size, a half, a quarter and an eighth.
    shapes = [(1, 1), (2, 3000), (3000, 1), (48, 80), (200, 160), (320, 481), (803, 640), (16, 16)]
    for number, shape in enumerate(shapes):
        noise = np.random.default_rng(0).integers(-40, 40, (*shape, 1))  # shows any aliasing
        noisy = np.uint8((picture(*shape, number) + noise).clip(0, 255))
        write(tmp_path / f"{number}.jpg", encode(noisy, quality=95, subsampling=0))
    [(paths, images, errors)] = images_to_predict(tmp_path, transform, 8)
    assert errors == [None] * 8
    for path, found, (height, width) in zip(paths, images, shapes, strict=True):
        side = round(0.875 * min(height, width))
        top, left = (height - side) // 2, (width - side) // 2
        with Image.open(path) as image:
            square = image.crop((left, top, left + side, top + side))
        expected = np.float32(square.resize((32, 32), Image.Resampling.BILINEAR))
        found = np.moveaxis(found, 0, -1) * transform.std + transform.mean
        assert np.abs(found - expected).mean() < (0.6 if side < 128 else 2.5), path


def test_predicts_one_file_whatever_its_name(tmp_path, picture, raw, write):
    path = write(tmp_path / "photo [1]*.txt", encode(picture(8, 8), "PNG"))
    [(paths, images, errors)] = images_to_predict(path, raw(), 4, "float16")
    assert (paths, errors, images.dtype) == ([str(path)], [None], "float16")
    np.testing.assert_array_equal(images[0], picture(8, 8))


def test_nothing_to_predict(tmp_path, raw):
    with pytest.raises(InputError, match="holds no images"):
        images_to_predict(tmp_path, raw(), 4)
    with pytest.raises(InputError, match="does not exist"):
        images_to_predict(tmp_path / "missing", raw(), 4)
