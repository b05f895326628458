"""Batches to evaluate on or to transcribe, as NumPy arrays."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kerasperf.data.shapes import round_up
from kerasperf.data.speech import audio
from kerasperf.data.speech.alphabet import Alphabet
from kerasperf.data.speech.audio import MAX_SECONDS, BrokenAudio, Span
from kerasperf.data.speech.batches import empty_batch
from kerasperf.data.speech.features import Features
from kerasperf.data.speech.recordings import Recordings
from kerasperf.data.speech.schedule import FRAME_MULTIPLE
from kerasperf.data.speech.transcripts import Transcripts
from kerasperf.data.walking import files_below
from kerasperf.data.worker import place_in_job
from kerasperf.runtime.errors import InputError, check_count
from kerasperf.runtime.storage.paths import PathLike, checked, exists, is_dir

_FRAMES_A_ROW = 2048  # a batch of longer clips has fewer rows, so that it needs no more memory


class EvaluationBatch(NamedTuple):
    """The first `len(clips)` rows are real, and the others have 0 frames.

    Attributes:
        clips: The clips' numbers in their `Recordings`.
        references: Their normalised transcripts, with any letters outside the alphabet.
        has_loss: For each row, whether CTC can align it. If not, its labels are all padding.
    """

    clips: list[int]
    references: list[str]
    features: np.ndarray
    frames: np.ndarray
    labels: np.ndarray
    has_loss: np.ndarray


class Inputs(NamedTuple):
    """A batch to transcribe, with a row and an item of `errors` for each path.

    An error is None, or says why that file cannot be read; its row then has 0 frames.
    """

    paths: list[str]
    features: np.ndarray
    frames: np.ndarray
    errors: list[str | None]


def evaluation_batches(
    recordings: Recordings,
    features: Features,
    alphabet: Alphabet,
    *,
    batch_size: int,
    stride: int,
    rank: int | None = None,
    size: int | None = None,
) -> Iterator[EvaluationBatch]:
    """This worker's share of one pass, longest first. No clip is left out, and none comes twice.

    The batches are the same for any number of workers, and so is the rounding in their results.
    Workers may get different numbers of them. The arguments are those of `SpeechBatches`.

    Raises:
        InputError: At once, if a clip is over the length limit. While iterating, if one is broken.
    """
    check_count("batch_size", batch_size)
    check_count("stride", stride)
    rank, size = place_in_job(rank, size)
    recordings.refuse(
        np.flatnonzero(recordings.seconds > MAX_SECONDS).tolist(),
        f"are over the limit of {MAX_SECONDS} s",
        "Split them, or give their parts an `offset` and a `duration`.",
        lambda clip: f"it is {recordings.seconds[clip]:,.1f} s long",
    )
    transcripts = Transcripts(recordings, alphabet)
    frames = features.frames(recordings.samples(features.rate))
    has_loss = transcripts.fit(frames, stride)
    scored = "they count in the error rates, but not in the loss"
    recordings.mention(
        np.flatnonzero(~has_loss).tolist(), f"are too short for their transcripts; {scored}"
    )
    recordings.mention(
        list(transcripts.outside),
        f"have letters or digits outside the alphabet ({transcripts.all_outside()}); {scored}",
    )
    has_loss[list(transcripts.outside)] = False

    order = np.argsort(-frames, kind="stable")
    plan = [(order[part], length) for part, length in _pack(frames[order].tolist(), batch_size)]
    widths: dict[int, int] = {}
    for clips, length in plan:
        longest = int(transcripts.lengths[clips].max(where=has_loss[clips], initial=1))
        widths[length] = max(widths.get(length, 0), round_up(longest))

    def load(clips: list[int], length: int) -> EvaluationBatch:
        rows = min(_rows(length, batch_size), len(recordings))
        references = [alphabet.normalize(recordings.text(clip)) for clip in clips]
        arrays = empty_batch(rows, length, widths[length], features.size)
        batch = EvaluationBatch(clips, references, *arrays, np.zeros(rows, bool))
        for row, (clip, text) in enumerate(zip(clips, references, strict=True)):
            batch.features[row, : frames[clip]] = features(recordings.signal(clip, features.rate))
            batch.frames[row], batch.has_loss[row] = frames[clip], has_loss[clip]
            if has_loss[clip]:
                batch.labels[row, : len(text)] = alphabet.encode(text)
        return batch

    return (load(clips.tolist(), length) for clips, length in plan[rank::size])


def clips_to_predict(path: PathLike, features: Features, batch_size: int) -> Iterator[Inputs]:
    """The features of an audio file, or of each one below a folder, in sorted order.

    Raises:
        InputError: `path` does not exist, or is a folder without audio.
    """
    check_count("batch_size", batch_size)
    audio.require_libraries()
    path = checked(path)
    if not exists(path):
        raise InputError(f"{path} does not exist. Expected an audio file, or a folder of them.")
    spans: dict[str, Span] = {}
    causes: dict[str, str] = {}
    paths = []
    for name in files_below(path) if is_dir(path) else [path]:
        try:
            span = audio.read_header(name)
        except BrokenAudio as error:
            if name != path and not name.lower().endswith(audio.SUFFIXES):
                continue
            causes[name] = str(error)
        else:
            if span.seconds > MAX_SECONDS:
                causes[name] = f"it is {span.seconds:,.1f} s long; the limit is {MAX_SECONDS} s"
            else:
                spans[name] = span
        paths.append(name)
    if not paths:
        raise InputError(f"{path} holds no audio files.")

    def frames_of(span: Span) -> int:
        return int(features.frames(audio.resampled_length(span.samples, span.rate, features.rate)))

    def load(names: list[str], length: int) -> Inputs:
        values, frames, _ = empty_batch(len(names), length, 0, features.size)
        for row, name in enumerate(names):
            try:
                if name in spans:
                    clip = features(audio.decode(name, spans[name], features.rate))
                    values[row, : len(clip)], frames[row] = clip, len(clip)
            except BrokenAudio as error:
                causes[name] = str(error)
        return Inputs(names, values, frames, [causes.get(name) for name in names])

    lengths = [frames_of(spans[name]) if name in spans else 0 for name in paths]
    return (load(paths[part], length) for part, length in _pack(lengths, batch_size))


def _pack(frames: Sequence[int], batch_size: int) -> Iterator[tuple[slice, int]]:
    """Cuts clips into batches in the order given. Yields each with its padded length."""
    start, length = 0, 0
    for end, own in enumerate(map(_padded, frames)):
        if end - start >= _rows(max(length, own), batch_size):
            yield slice(start, end), length
            start, length = end, 0
        length = max(length, own)
    if frames:
        yield slice(start, len(frames)), length


def _padded(frames: int) -> int:
    """The next of 16, 32, 48, 64, 96, 128, 192 and so on."""
    step = max(FRAME_MULTIPLE, 2 ** (frames.bit_length() - 2))
    return max(1, -(-frames // step)) * step


def _rows(length: int, batch_size: int) -> int:
    return max(1, min(batch_size, batch_size * _FRAMES_A_ROW // length))
