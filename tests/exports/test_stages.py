"""Each stage in the graph against the NumPy, Pillow or Python code that `predict` runs."""

import io
import struct

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given, strategies as st
from PIL import Image, ImageOps

import kerasperf as kp
from kerasperf.data.images.transform import ImageTransform
from kerasperf.data.speech import Alphabet, Features
from kerasperf.data.speech.features import RECIPES
from kerasperf.data.text.vocabulary import BOS, EOS, Vocabulary
from kerasperf.exports import images, new_axes, speech, translation
from kerasperf.exports.image_bytes import decode_upright
from kerasperf.layers import routes
from kerasperf.models.transformer import Transformer

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("order", "<>")
def test_an_image_is_turned_as_pillow_turns_it(kind, order):
    image = Image.fromarray(RNG.integers(0, 256, (6, 9, 3), np.uint8))
    for orientation in range(10):  # 0 and 9 mean nothing
        exif, file = Image.Exif(), io.BytesIO()
        exif.endian = order
        exif.update({0x010F: "a camera", 0x0112: orientation, 0x0128: 3})
        image.save(file, kind, exif=exif.tobytes(), lossless=True, subsampling=0)
        wanted = np.asarray(ImageOps.exif_transpose(Image.open(file)))
        np.testing.assert_allclose(decode_upright(file.getvalue(), 9), np.float32(wanted), atol=1)


@pytest.mark.parametrize(
    "kind, mode",
    [
        *[("PNG", "LA"), ("PNG", "P"), ("WEBP", "RGBA"), ("JPEG", "CMYK")],
        *[("BMP", "RGB"), ("BMP", "RGBA"), ("BMP", "P"), ("BMP", "L"), ("GIF", "P")],
    ],
)
def test_every_kind_of_image_becomes_rgb(kind, mode):
    file = io.BytesIO()
    image = Image.fromarray(RNG.integers(1, 256, (6, 9, 4), np.uint8))
    image.convert(mode).save(file, kind, lossless=True)
    wanted = np.float32(Image.open(file).convert("RGBA"))[..., :3]
    np.testing.assert_allclose(decode_upright(file.getvalue(), 9), wanted, atol=1)


def test_what_is_clear_in_a_gif_keeps_its_colour():
    file, pixels = io.BytesIO(), np.uint8([[0, 1], [1, 0]])
    image, palette = Image.fromarray(pixels), np.uint8([[250, 240, 230], [10, 20, 30]])
    image.putpalette(palette.tobytes())
    image.save(file, "GIF", transparency=0)
    np.testing.assert_array_equal(decode_upright(file.getvalue(), 9), palette[pixels])


def test_a_bitmap_s_masks_tell_the_order_of_its_channels():
    masks = struct.pack("<4I", 0xFF << 24, 0xFF << 16, 0xFF << 8, 0)
    header = struct.pack("<IiiHHI20x", 56, 1, 1, 1, 32, 3) + masks
    data = b"BM" + struct.pack("<I4xI", 74, 70) + header + bytes([0, 30, 20, 10])
    assert Image.open(io.BytesIO(data)).getpixel((0, 0)) == (10, 20, 30)
    np.testing.assert_array_equal(decode_upright(data, 9), [[[10, 20, 30]]])


@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from([1.0, 0.875, 0.3]))
def test_pixels_are_resized_as_tensorflow_resizes_them(height, width, fraction):
    transform = ImageTransform(size=8, eval_crop_fraction=fraction)
    pixels = RNG.integers(0, 256, (2, height, width, 3), np.uint8)
    side = max(1, int(min(height, width) * fraction + 0.5))
    square = pixels[:, (height - side) // 2 :, (width - side) // 2 :][:, :side, :side]
    wanted = (tf.image.resize(square, (8, 8), antialias=True) - transform.mean) / transform.std
    seen = []

    def model(prepared, training):
        seen.append(prepared)
        return tf.zeros([2, 1])

    images.pipeline(model, transform, ["a"], portable=True).predict(tf.constant(pixels))
    np.testing.assert_allclose(seen[0], wanted, atol=1e-4)


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_features_are_those_of_training(recipe):
    features = Features.named(recipe)
    noises = [RNG.standard_normal(n, np.float32) for n in (170, 319, 320, 321, 480, 481, 9000)]
    for signal in [*noises, np.zeros(0, np.float32), np.zeros(4000, np.float32)]:
        found, wanted = speech.features_of(tf.constant(signal), features), features(signal)
        assert found.shape == wanted.shape
        assert np.abs(found - wanted).mean() < 1e-3


@given(st.lists(st.integers(0, 5), min_size=1, max_size=12), st.sampled_from([1, 3]), st.booleans())
@example([5], 1, True)
@example([1, 5, 1, 0, 0, 5, 0, 1, 5, 1, 4, 1], 1, False)
def test_a_transcript_is_spelled_as_predict_spells_it(path, beam_size, portable):
    alphabet, beam_size = Alphabet("a \u00df\u8a9e\U0001f600"), 1 if portable else beam_size
    logits = np.eye(6, dtype="f4")[None, path] * 9

    def model(inputs, training):
        return tf.constant(logits)

    graph = speech.pipeline(model, Features(dither=0), alphabet, beam_size, portable=portable)
    found = bytes(graph.predict(tf.zeros(10))["transcript"].numpy()).decode()
    assert found == alphabet.decode(kp.models.ctc_decode(logits, beam_size)[0])


def foreign_vocabulary():
    """With SentencePiece's usual ids, which are not ours."""
    import sentencepiece

    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["abc cab"]), model_writer=file, model_type="char", minloglevel=2
    )
    return Vocabulary(file.getvalue())


@pytest.mark.parametrize("beam_size, length_penalty", [(1, 0.6), (2, 0.0), (5, 1.5)])
def test_the_search_finds_what_beam_search_finds(beam_size, length_penalty):
    vocabulary = foreign_vocabulary()
    theirs = vocabulary.piece_ids()
    model = Transformer(vocabulary.size, 8, 8, heads=2, depth=1, sharing="none")
    search = kp.models.BeamSearch(model, beam_size, length_penalty)
    graph = translation.pipeline(model, search, vocabulary, 20)
    predict = tf.function(graph.predict, input_signature=graph.inputs, autograph=False)
    chance, endings = np.random.default_rng(1), set()
    for spread in [0.3, 1, 1, 3] * 2:
        model.set_weights([chance.normal(0, spread, w.shape) for w in model.get_weights()])
        sources = [chance.integers(3, vocabulary.size, n) for n in (5, 1, 3)]
        pieces = np.full((4, 5), -1, np.int32)  # the last is an empty line
        for row, source in zip(pieces, sources, strict=False):
            row[: len(source)] = theirs[source]
        wanted = search([[BOS, *source, EOS] for source in sources])
        found = [row[row >= 0].tolist() for row in predict(pieces)["translations"].numpy()]
        assert found == [[theirs[i] for i in ids if i >= 3] for ids in [*wanted, []]]
        endings.update(ids[-1] == EOS for ids in wanted)
    assert endings == {True, False}  # some ended, and some met the limit


@pytest.mark.parametrize(
    "index",
    [None, np.s_[:, None, None, 1], np.s_[..., None], np.s_[None, 1, ..., None, 1:, None]],
    ids=str,
)
def test_new_axes_leave_the_slice(index):
    new_axes.install()
    x = RNG.standard_normal((2, 3, 4), np.float32)

    def masks():
        graph = tf.function(lambda x: x[index]).get_concrete_function(tf.TensorSpec([None] * 3))
        np.testing.assert_array_equal(graph(x), x[index], strict=True)
        slices = [op for op in graph.graph.get_operations() if op.type == "StridedSlice"]
        return [op.get_attr("new_axis_mask") for op in slices]

    with routes.portable():
        assert not any(masks())
    assert any(masks())
