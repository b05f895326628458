import itertools
import re
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import soundfile
import tensorflow as tf
from audio_files import write_clip, write_corpus
from hypothesis import given, settings, strategies as st

from kerasperf.data import speech
from kerasperf.data.speech.batches import count_frames
from kerasperf.data.speech.schedule import Schedule
from kerasperf.runtime.errors import InputError

ALPHABET, FEATURES = speech.Alphabet(), speech.Features()
TEXTS = [letter + "ab cd"[: n % 5].strip() * (1 + n % 3) for n, letter in enumerate("efghijklmno")]
EVERYTHING = speech.Augmentation(0.1, True, (-60, -40), 2, 2)


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return speech.Recordings(write_corpus(tmp_path_factory.mktemp("clips"), TEXTS))


def batches_of(clips, features=FEATURES, **options):
    options = {"batch_size": 3, "stride": 2, **options}
    return speech.SpeechBatches(clips, features, ALPHABET, **options)


def rows_of(batch):
    """Each real row's features by its text, after checking the padding."""
    found = {}
    for values, frames, labels in zip(*batch, strict=True):
        assert not values[frames:].any() and (frames or (labels == -1).all())
        if frames:
            found[ALPHABET.decode(labels)] = values[:frames].tobytes()
    return found


def with_lengths(folder, seconds_by_text):
    manifest = write_corpus(folder, list(seconds_by_text))
    for number, seconds in enumerate(seconds_by_text.values()):
        soundfile.write(folder / f"wav/{number:04}.wav", np.zeros(round(seconds * 1000)), 1000)
    return speech.Recordings(manifest)


def spoil(folder, number):
    soundfile.write(folder / f"wav/{number:04}.wav", np.full(8000, np.nan), 8000, "FLOAT")


@settings(max_examples=8)
@given(st.integers(1, 3), st.integers(1, 4), st.integers(1, 2), st.integers(0, 99))
def test_workers_share_the_updates_of_one(clips, rows, size, accumulation, seed):
    options = {"augmentation": EVERYTHING, "seed": seed}
    alone = batches_of(clips, batch_size=rows * size * accumulation, **options)
    options |= {"batch_size": rows, "size": size, "accumulation_steps": accumulation}
    workers = [batches_of(clips, rank=rank, **options) for rank in range(size)]
    assert {w.steps_per_epoch for w in workers} == {alone.steps_per_epoch * accumulation}
    epoch = []
    for update in range(alone.steps_per_epoch, 2 * alone.steps_per_epoch):
        steps = range(update * accumulation, (update + 1) * accumulation)
        parts = [worker.batch(step) for worker in workers for step in steps]
        (shape,) = {(*part[0].shape[:2], part[2].shape[1]) for part in parts}
        assert shape in workers[0].shapes and shape[1] % 16 == 0
        shared = [row for part in parts for row in rows_of(part).items()]
        assert sorted(shared) == sorted(rows_of(alone.batch(update)).items())
        epoch += [text for text, _ in shared]
    assert sorted(epoch) == sorted(TEXTS)


def test_seeds_and_epochs_change_order_and_augmentation(clips):
    def epoch(number, **options):
        batches = batches_of(clips, **options)
        steps = range(number * batches.steps_per_epoch, (number + 1) * batches.steps_per_epoch)
        return {text: row for step in steps for text, row in rows_of(batches.batch(step)).items()}

    first = epoch(0, augmentation=EVERYTHING)
    for other in (epoch(1, augmentation=EVERYTHING), epoch(0, augmentation=EVERYTHING, seed=1)):
        assert list(other) != list(first) and all(other[text] != first[text] for text in TEXTS)
    plain = speech.Features.named("wave2letter")
    expected = {text: plain(clips.signal(n, 16000)).tobytes() for n, text in enumerate(TEXTS)}
    assert epoch(3, features=plain) == expected


def test_speed_perturbation_changes_the_length(tmp_path):
    clips = with_lengths(tmp_path, {"a": 1.0})
    batches = batches_of(clips, augmentation=speech.Augmentation(0.1))
    assert {int(batches.batch(step)[1][0]) for step in range(20)} == {91, 101, 111}


def test_a_large_corpus_has_few_shapes_and_little_padding():
    frames = np.random.default_rng(0).integers(100, 1671, 20_000)
    schedule = Schedule(np.arange(len(frames)), frames, 32, 0)
    updates = [schedule.update(number) for number in range(schedule.updates_per_epoch)]
    assert len(schedule.buckets) <= 12
    assert all(frames[clips].max() <= length for _, length, clips in updates)
    assert frames.sum() > 0.9 * sum(32 * length for _, length, _ in updates)


def test_the_dataset_starts_at_any_step_without_reading_earlier_ones(clips, monkeypatch):
    batches, first = batches_of(clips, augmentation=EVERYTHING), 10**12 + 1
    batch, asked = batches.batch, []
    monkeypatch.setattr(batches, "batch", lambda step, turn: asked.append(step) or batch(step))
    dataset = batches.dataset(first)
    assert dataset.cardinality() == tf.data.INFINITE_CARDINALITY
    types = [spec.dtype for spec in tf.nest.flatten(dataset.element_spec)]
    assert types == [tf.float32, tf.int32, tf.int32]
    fresh = batches_of(clips, augmentation=EVERYTHING)
    for step, found in enumerate(dataset.take(9), first):
        expected = fresh.batch(step)
        for part, wanted in zip(tf.nest.flatten(found), expected, strict=True):
            np.testing.assert_array_equal(part, wanted)
        real = expected[1].sum(), expected[0][..., 0].size, len(rows_of(expected))
        assert count_frames(found) == real
    assert min(asked) == first


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, {"abcdef", "abcde", "aabb", "a"}),
        ({"augmentation": speech.Augmentation(0.1)}, {"abcde", "a"}),
        ({"stride": 1}, {"abcdef", "abcde", "aabb", "aabbc", "a"}),
        ({"max_duration": None}, {"abcdef", "abcde", "aabb", "a", "long"}),
    ],
)
def test_clips_too_short_or_long_are_left_out_and_counted(tmp_path, capsys, options, kept):
    # A tenth of a second is 11 frames and 6 outputs, or 5 outputs when played faster.
    lengths = dict.fromkeys(["abcdef", "abcde", "aabb", "aabbc"], 0.1)
    clips = with_lengths(tmp_path, {**lengths, "a": 2, "long": 2.1, "huge": 121})
    batches = batches_of(clips, **{"max_duration": 2, **options})
    steps = range(batches.steps_per_epoch)
    assert {text for step in steps for text in rows_of(batches.batch(step))} == kept
    assert batches.examples() == {"used": len(kept), "skipped": 7 - len(kept)}
    assert "s long, and are left out (line " in capsys.readouterr().err


def test_exactly_the_clips_that_ctc_can_align_have_a_loss(tmp_path):
    texts = ["".join(text) for n in (4, 5) for text in itertools.product("ab", repeat=n)]
    clips = with_lengths(tmp_path, dict.fromkeys(texts, 0.1))
    (batch,) = speech.evaluation_batches(clips, FEATURES, ALPHABET, batch_size=64, stride=2)
    labels = np.array([ALPHABET.encode(text.ljust(5)) for text in batch.references])
    lengths = np.array([len(text) for text in batch.references], "int32")
    logits = np.zeros((len(texts), 6, 29), "float32")
    losses = keras.ops.ctc_loss(labels, logits, lengths, -(-batch.frames // 2), mask_index=28)
    assert 0 < batch.has_loss.sum() < len(texts)
    np.testing.assert_array_equal(batch.has_loss, np.asarray(losses) < 100)


def test_training_refuses_what_it_cannot_learn(tmp_path):
    clips = speech.Recordings(write_corpus(tmp_path / "a", ["Café", "fine", "room 42"]))
    with pytest.raises(InputError, match=r"(?s)--alphabet.*line 2: \S+ é\n.*line 4: \S+ 2 4$"):
        batches_of(clips)
    with pytest.raises(InputError, match="no clip is left.*1 are over 16.7 s.*1 are too short"):
        batches_of(with_lengths(tmp_path / "b", {"a": 17, "abc": 0}))
    with pytest.raises(InputError, match="every transcript is empty"):
        batches_of(with_lengths(tmp_path / "c", {"": 1, "?": 1}))


def test_empty_transcripts_and_spoken_signs_get_a_notice(tmp_path, capsys):
    batches = batches_of(speech.Recordings(write_corpus(tmp_path, ["a", "", "b & c"])))
    assert batches.examples() == {"used": 3, "skipped": 0}
    said = capsys.readouterr().err
    assert "hold no speech (line 3)" in said and "spell it out (line 4)" in said


def test_a_clip_that_breaks_is_skipped_and_many_stop_the_run(tmp_path, capsys):
    manifest = write_corpus(tmp_path, ["a", "b", "c"])
    spoil(tmp_path, 1)
    batches = batches_of(speech.Recordings(manifest))
    steps = range(batches.steps_per_epoch)
    assert {text for step in steps for text in rows_of(batches.batch(step))} == {"a", "c"}
    assert batches.examples() == {"used": 2, "skipped": 1}
    assert f"skipping {manifest}, line 3" in capsys.readouterr().err
    spoil(tmp_path, 2)
    with pytest.raises(tf.errors.OpError, match="Too many clips"):
        list(batches.dataset().take(5))
    with pytest.raises(InputError, match="2 of 3 clips cannot be decoded.*line 3"):
        batches.raise_if_stopped()


@pytest.mark.parametrize("frames", [1, 7, 200])
def test_synthetic_batches_can_be_aligned(frames):
    dataset = speech.synthetic_speech(4, frames, FEATURES, ALPHABET, stride=8)
    (values, lengths), labels = next(dataset.as_numpy_iterator())
    assert values.shape == (4, frames, 64) and lengths.tolist() == [frames] * 4
    assert 0 <= labels.min() <= labels.max() < 28 and 2 * labels.shape[1] - 1 <= -(-frames // 8)


@settings(max_examples=8)
@given(st.integers(1, 5), st.sampled_from([1, 2, 3, 13]))
def test_evaluation_has_every_clip_once(clips, rows, size):
    alone = speech.evaluation_batches(clips, FEATURES, ALPHABET, batch_size=rows, stride=2)
    shapes = {tuple(b.clips): (b.features.shape, b.labels.shape) for b in alone}
    found = []
    for rank in range(size):
        options = {"batch_size": rows, "stride": 2, "rank": rank, "size": size}
        for batch in speech.evaluation_batches(clips, FEATURES, ALPHABET, **options):
            assert (batch.features.shape, batch.labels.shape) == shapes[tuple(batch.clips)]
            real = rows_of((batch.features, batch.frames, batch.labels))
            assert list(real) == batch.references == [TEXTS[clip] for clip in batch.clips]
            assert batch.has_loss.tolist() == (batch.frames > 0).tolist()
            found += zip(batch.clips, real.values(), strict=True)
    expected = [(n, FEATURES(clips.signal(n, 16000)).tobytes()) for n in range(len(TEXTS))]
    assert sorted(found) == expected


def test_evaluation_keeps_the_clips_that_training_would_not(tmp_path, capsys):
    clips = with_lengths(tmp_path, {"long": 25, "Café 5": 1, "too short": 0.05, "fine": 0.5})
    batches = list(speech.evaluation_batches(clips, FEATURES, ALPHABET, batch_size=3, stride=2))
    assert [b.features.shape[:2] for b in batches] == [(2, 3072), (3, 64)]
    assert [b.references for b in batches] == [["long", "café 5"], ["fine", "too short"]]
    assert [b.has_loss.tolist() for b in batches] == [[True, False], [True, False, False]]
    said = capsys.readouterr().err
    assert "too short" in said and "(line 4)" in said and "(5 é)" in said and "(line 3)" in said
    with pytest.raises(InputError, match="(?s)limit of 120 s.*line 2"):
        clips = with_lengths(tmp_path, {"a": 121})
        speech.evaluation_batches(clips, FEATURES, ALPHABET, batch_size=3, stride=2)


def test_predicting_takes_a_file_or_a_folder(tmp_path):
    clips = speech.Recordings(write_corpus(tmp_path, ["one", "seven", "x"]))
    spoil(tmp_path, 2)
    write_clip(tmp_path / "a.flac", "a").rename(tmp_path / "no suffix")
    soundfile.write(tmp_path / "long.wav", np.zeros(121_000), 1000)
    for name in ("bad.mp3", "._hidden.wav"):
        (tmp_path / name).write_text("not audio")
    batches = list(speech.clips_to_predict(tmp_path, FEATURES, 4))
    names = ["bad.mp3", "long.wav", "no suffix", *(f"wav/000{n}.wav" for n in range(3))]
    assert [p for b in batches for p in b.paths] == [str(tmp_path / name) for name in names]
    assert [n for b in batches for n in b.frames] == [0, 0, 11, 31, 51, 0]
    errors = [error for batch in batches for error in batch.errors]
    assert [bool(error) for error in errors] == [True, True, False, False, False, True]
    assert "the limit is 120 s" in errors[1]
    (one,) = speech.clips_to_predict(tmp_path / "wav/0001.wav", FEATURES, 4)
    np.testing.assert_array_equal(one.features[0, :51], FEATURES(clips.signal(1, 16000)))
    (tmp_path / "none").mkdir()
    for name, message in (("none", "holds no audio"), ("absent", "does not exist")):
        with pytest.raises(InputError, match=message):
            speech.clips_to_predict(tmp_path / name, FEATURES, 4)


def test_importing_loads_neither_tensorflow_nor_the_extra():
    code = "import sys, kerasperf as kp; kp.data.speech.Features(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"tensorflow", "keras", "soundfile", "soxr"} & set(loaded)


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    write_corpus(tmp_path, ["one", "two"]).rename(tmp_path / "train.csv")
    page = (Path(__file__).parents[3] / "docs/speech-data.md").read_text()
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), names)
    batch = [names[name].numpy() for name in ("values", "frames", "labels")]
    assert sorted(rows_of(batch)) == ["one", "two"]
