"""Data on a real S3 server reads as the same data on a disk does."""

import gzip
import itertools
import shutil
import tarfile
import types

import audio_files
import image_files
import numpy as np
import pandas
import pytest
import small_runs
import tensorflow as tf

import kerasperf as kp
from kerasperf.data import images, speech, text
from kerasperf.data.images import record_index
from kerasperf.data.text.lines import read_lines
from kerasperf.runtime.errors import StorageError
from kerasperf.runtime.storage import copies

pytestmark = pytest.mark.integration

TRANSFORM = images.ImageTransform(8)


def training(split):
    return iter(split.for_training(TRANSFORM, 8, seed=1).dataset)


def taken(batches, count):
    return [
        [part.numpy().tobytes() for part in batch] for batch in itertools.islice(batches, count)
    ]


def copies_in(tmp_path):
    return list(tmp_path.glob("cache/kerasperf/storage/*/[!.]*"))


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    """Their folder, and their first batches. One record's image is damaged."""
    folder = image_files.make_tfrecords(tmp_path_factory.mktemp("records"), 2, 12, 8, 0)
    data = bytearray((shard := folder / "train-00001-of-00002").read_bytes())
    data[data.rindex(b"JFIF")] ^= 1
    shard.write_bytes(data)
    split = images.open_images(folder).train
    return folder, split.fingerprint(), taken(training(split), 30)


@pytest.mark.parametrize("room", [2, 1, 0])
def test_records_give_the_same_batches_however_many_fit_on_the_disk(
    store, link, records, room, tmp_path, monkeypatch
):
    folder, fingerprint, batches = records
    turns = itertools.count()
    monkeypatch.setattr(
        shutil,
        "disk_usage",
        lambda _: types.SimpleNamespace(total=1e9, free=1e9 * (next(turns) < room)),
    )
    split = images.open_images(store.put(folder, "data")).train
    assert split.fingerprint() == fingerprint and len(copies_in(tmp_path)) == room
    found = taken(stream := training(split), 1)
    link.cut_for(0.5)
    assert found + taken(stream, 29) == batches
    (skipped,) = split.tally().skipped
    assert skipped.startswith(f"{store.url}/data/train-00001-of-00002, record 12")


@pytest.mark.parametrize("cache", "01")
def test_a_file_that_was_replaced_is_read_anew(store, cache, tmp_path, monkeypatch):
    monkeypatch.setenv(copies.CACHE, cache)
    monkeypatch.setattr(record_index, "CACHE_FROM_BYTES", 0)
    for first_label, names in [(0, ["0", "1"]), (1, ["1", "2"])]:  # the size stays
        image_files.make_tfrecords(
            tmp_path / "data", 2, 2, 8, 0, first_label=first_label, named=False
        )
        assert images.open_images(store.put(tmp_path / "data", "data")).class_names == names
    assert len(copies_in(tmp_path)) == 4 * int(cache)


def test_class_folders_read_the_same_and_a_lost_store_blames_no_image(
    store, link, tmp_path, monkeypatch
):
    folder = image_files.make_folders(tmp_path / "data", ["a b", "caf\u00e9 #1+%20"], 8, 8, 0)
    (folder / "train/a b/0000.jpg").rename(folder / "train/a b/no suffix")
    (folder / "train/a b/empty.jpg").touch()
    local, remote = images.open_images(folder), images.open_images(store.put(folder, "data"))
    assert remote.class_names == local.class_names
    assert remote.train.fingerprint() == local.train.fingerprint()
    assert taken(stream := training(remote.train), 3) == taken(training(local.train), 3)

    monkeypatch.setenv("KERASPERF_STORAGE_TIMEOUT", "0")
    link.is_cut = True
    with pytest.raises(tf.errors.OpError):
        taken(stream, 1000)
    with pytest.raises(StorageError, match="could not be reached"):
        remote.train.raise_if_stopped()
    assert remote.train.tally().skipped == [f"{store.url}/data/train/a b/empty.jpg"]


@pytest.mark.parametrize("cache", "01")
def test_tables_and_shards_read_the_same(store, cache, tmp_path, monkeypatch):
    monkeypatch.setenv(copies.CACHE, cache)
    folder = image_files.make_folders(tmp_path / "folders", 2, 3, 8, 0)
    files = {path.read_bytes(): path.parent.name for path in sorted(folder.glob("*/*/*"))}
    (root := tmp_path / "data/table/images").mkdir(parents=True)
    with tarfile.open(tmp_path / "data/shard.tar", "w") as tar:
        for number, (data, label) in enumerate(files.items()):
            (root / f"{number}.jpg").write_bytes(data)
            (root / f"{number}.cls").write_text(label)
        tar.add(root, ".")
    rows = [f"{number},{label}" for number, label in enumerate(files.values())]
    (root.parent / "labels.csv").write_text("\n".join(["id,label", *rows]))
    pandas.DataFrame(files.items(), columns=["image", "label"]).to_parquet(root / "../../a.parquet")
    local, url = images.open_images(folder).train, store.put(tmp_path / "data", "data")
    for name in ("table", "a.parquet", "shard.tar"):
        assert (remote := images.open_images(f"{url}/{name}").train).fingerprint() == (
            local.fingerprint()
        )
    assert taken(training(remote), 1) == taken(training(local), 1)


def test_text_reads_the_same(store, tmp_path):
    small_runs.write_data("translation", folder := tmp_path / "data")
    (folder / "text.gz").write_bytes(gzip.compress((folder / "text.en").read_bytes()))
    url = store.put(folder, "data")
    assert list(read_lines(f"{url}/text.gz")) == list(read_lines(folder / "text.en"))
    remote = text.ParallelCorpus(f"{url}/text.en", f"{url}/text.de", vocabulary_size=40)
    remote.vocabulary.save(vocabulary := f"{url}/pieces.model")
    local = text.ParallelCorpus(
        folder / "text.en", folder / "text.de", vocabulary=vocabulary, cache_dir=tmp_path / "other"
    )
    assert remote.digest == local.digest and np.array_equal(remote.lengths, local.lengths)
    with pytest.raises(kp.InputError, match=f"Cannot read {url}/absent: No such file"):
        text.ParallelCorpus(f"{url}/absent", f"{url}/text.de")
    with pytest.raises(kp.InputError, match="`cache_dir` must be a local folder"):
        text.ParallelCorpus(f"{url}/text.en", f"{url}/text.de", cache_dir=url)


@pytest.mark.parametrize("cache", "01")
def test_recordings_read_the_same(store, cache, tmp_path, monkeypatch):
    monkeypatch.setenv(copies.CACHE, cache)
    (folder := tmp_path / "data").mkdir()
    for stem in ("red", "dog"):
        audio_files.write_clip(folder / f"{stem}.wav", stem)
    (folder / "1.trans.txt").write_text("red red\ndog dog\n")
    (folder / "lists").mkdir()
    rows = "wav_filename,transcript\n{}red.wav,red\n{}dog.wav,dog\n"
    (folder / "lists/all.csv").write_text(rows.format("../", "./..\\"))
    (folder / "lists/lost.csv").write_text(rows.format("../", ""))
    url, local = store.put(folder, "data"), speech.Recordings(folder)
    (tmp_path / "urls.csv").write_text(rows.format(f"{url}/", f"{url}/"))
    for manifest in (url, f"{url}/lists/all.csv", tmp_path / "urls.csv"):
        remote = speech.Recordings(manifest)
        assert remote.digest == local.digest
        assert np.array_equal(remote.signal(1, 8000), local.signal(1, 8000))
    assert len(copies_in(tmp_path)) == 2 * int(cache)
    with pytest.raises(kp.InputError, match=f"line 3: {url}/lists/dog.wav: it does not exist"):
        speech.Recordings(f"{url}/lists/lost.csv")
