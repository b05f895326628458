import json
import os
import shutil

import keras
import numpy as np
import pytest
from image_files import encode, make_folders, make_tfrecords

from kerasperf import InputError
from kerasperf.data.images import open_images

PNG = encode(np.zeros((4, 4), np.uint8), "PNG")


def labels_of(split, transform):
    return [int(n) for _, labels in split.for_evaluation(transform, 64).dataset for n in labels]


def test_numbers_classes_as_keras_does(tmp_path, raw):
    make_folders(tmp_path, ["b", "10", "a", "9", "C"], 2, 8, 1)
    shutil.rmtree(tmp_path / "val/9")
    data = open_images(tmp_path)
    stock = keras.utils.image_dataset_from_directory(tmp_path / "train", verbose=False)
    assert (data.class_names, data.format) == (stock.class_names, "folders")
    assert (len(data.train), labels_of(data.val, raw())) == (10, [0, 2, 3, 4])


def test_any_name_is_read_and_clutter_is_not(tmp_path, raw, write, capsys, monkeypatch):
    root = tmp_path / "my [data]*"
    names = ["a b", "[a-z]*?", "cafe\u0301", os.fsdecode(b"latin\xe9"), "gs:"]
    for name in names:
        write(root / "Train" / name / "deeper" / f"{name}.PnG", PNG)
    clutter = [".DS_Store", "._a.png", "Thumbs.db", "@eaDir/a.png", ".ipynb_checkpoints/a.png"]
    for name in [*clutter, "__MACOSX/a.png", "a b/notes.txt", "loose.png"]:
        write(root / "Train" / name, PNG)
    for name in clutter:
        write(root / "Train/a b" / name, PNG)
    (root / "Train/a b/up").symlink_to("..")
    (root / "Train/a b/itself").symlink_to("itself")
    monkeypatch.chdir(tmp_path)
    data = open_images(root.name)
    assert data.class_names == ["[a-z]*?", "a b", "caf\u00e9", "gs:", "latin\\xe9"]
    json.dumps(data.class_names, ensure_ascii=False).encode()
    assert (data.val, labels_of(data.train, raw())) == (None, [0, 1, 2, 3, 4])
    said = capsys.readouterr().err
    assert "loose.png" in said and "not images" in said and "skipping" not in said


def test_a_stored_runs_classes_decide(tmp_path, raw):
    make_folders(tmp_path, ["cat", "dog"], 0, 8, 1)
    data = open_images(tmp_path, ["dog", "emu", "cat"])
    assert (data.train, data.class_names) == (None, ["dog", "emu", "cat"])
    assert labels_of(data.val, raw()) == [2, 0]
    with pytest.raises(InputError, match="'cat'.*of the model. Did you mean cats"):
        open_images(tmp_path, ["cats", "dog"])


def test_a_class_only_in_validation_is_refused(tmp_path, write):
    make_folders(tmp_path, 2, 1, 8, 1)
    write(tmp_path / "val/extra/a.png", PNG)
    with pytest.raises(InputError, match="val has the class folder 'extra'.*train"):
        open_images(tmp_path)


@pytest.mark.parametrize(
    ("paths", "problem"),
    [
        ([], "does not exist"),
        ([".DS_Store"], "is empty"),
        (["cat/a.png", "dog/a.txt"], "only cat/, dog/"),
        (["train-1.png"], "only train-1.png"),
        (["train/a.png"], "train has images, but not in class folders"),
        (["train/cat/a.png", "val/a.png"], "val has images, but not in class folders"),
        (["train/cat/a.txt"], "train has no images"),
    ],
)
def test_a_wrong_layout_shows_the_right_one(tmp_path, write, paths, problem):
    for path in paths:
        write(tmp_path / "data" / path, PNG)
    with pytest.raises(InputError, match=f"(?s){problem}.*train/CLASS.*train-00000-of-01024"):
        open_images(tmp_path / "data")


def test_records_may_lie_in_folders_among_other_files(tmp_path, write):
    make_tfrecords(tmp_path, 2, 2, 8, 1)
    for path in list(tmp_path.iterdir()):
        folder = tmp_path / path.name.split("-")[0]
        write(folder / f"{path.name}.idx", b"0 100\n")
        path.rename(folder / f"{path.name}.tfrecord")
    data = open_images(tmp_path)
    assert (data.format, len(data.train), len(data.val)) == ("tfrecords", 4, 2)
