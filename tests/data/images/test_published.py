"""Each layout that images are published in gives what the same class folders give."""

import gzip
import io
import json
import os
import shutil
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from image_files import make_folders, make_tfrecords, write_records

from kerasperf import InputError
from kerasperf.data.images import open_images, packed
from kerasperf.runs import presets
from kerasperf.tasks import task

NAMES = ["cat", "dog", "émeu"]


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return make_folders(tmp_path_factory.mktemp("clean"), NAMES, 4, 8, 2)


def examples(clean, split):
    """(name, bytes, class) in the order of the class folders."""
    paths = sorted((clean / split).glob("*/*"))
    return [(f"{split[0]}{n:02}", p.read_bytes(), p.parent.name) for n, p in enumerate(paths)]


def summary(data):
    return data.class_names, [split and split.fingerprint() for split in (data.train, data.val)]


def batch_of(split, transform):
    [(images, labels)] = split.for_evaluation(transform, 64).dataset.as_numpy_iterator()
    return images.tolist(), labels.tolist()


def copy(clean, root, **places):
    for split, place in places.items():
        shutil.copytree(clean / split, root / place)
    return root


FOLDERS = {
    "one folder too many": ("train/images", "val/images", "the classes are those in"),
    "two too many": ("train/train/train", "val", "the classes are those in"),
    "above the splits": ("unpacked/data/train", "unpacked/data/val", ""),
    "longer names": ("seg_train/seg_train", "seg_test/seg_test", "test split is scored"),
    "test": ("Training", "Testing", "test split is scored"),
    "dev": ("train", "dev", "dev split is scored"),
    "eval": ("train", "eval", "eval split is scored"),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_class_folders_under_other_names_and_depths(clean, tmp_path, capsys, name):
    train, val, said = FOLDERS[name]
    copy(clean, tmp_path, train=train, val=val)
    assert summary(open_images(tmp_path)) == summary(open_images(clean))
    assert said in capsys.readouterr().err
    assert summary(open_images(tmp_path, NAMES)) == summary(open_images(clean))


def test_what_is_passed_over_is_named_and_can_be_given_alone(clean, tmp_path, capsys):
    copy(clean, tmp_path, train="train", val="val")
    copy(clean, tmp_path, train="train_backup", val="test")
    assert summary(open_images(tmp_path)) == summary(open_images(clean))
    assert "not used: test/, train_backup/" in capsys.readouterr().err
    alone = open_images(tmp_path / "test", NAMES)
    assert (alone.train, alone.val.fingerprint()) == (None, open_images(clean).val.fingerprint())


@pytest.mark.parametrize("place", ["test", "test/unknown"])
def test_an_unlabelled_test_folder_is_not_scored(clean, tmp_path, capsys, place):
    shutil.copytree(clean / "val/cat", copy(clean, tmp_path, train="train") / place)
    assert open_images(tmp_path).val is None
    assert "It is not scored" in capsys.readouterr().err


def test_other_files_beside_class_folders_change_nothing(clean, tmp_path, write):
    copy(clean, tmp_path, train="train", val="val")
    strays = ["train-labels.pkl", "train_2020.npy", "val-notes.pdf", "train-1", "train.tar.gz"]
    for name in [
        *strays,
        "train.csv",
        "test.tar",
        "LICENSE",
        "train/train-log.html",
        "val/index.db",
    ]:
        write(tmp_path / name, b"\x80 other content")
    shutil.copy(tmp_path / "train/cat/0000.jpg", tmp_path / "train/cat/0000.jpg.bak")
    assert summary(open_images(tmp_path)) == summary(open_images(clean))


def test_class_folders_with_no_split_are_for_training(clean, tmp_path, write):
    root = copy(clean, tmp_path, train="photos") / "photos"
    write(root / "LICENSE.txt", b"terms")
    write_tar(tmp_path / "photos.tar.gz", [("photos/LICENSE.txt", b"terms")])
    names, (train, _) = summary(open_images(clean))
    assert summary(open_images(root)) == summary(open_images(tmp_path)) == (names, [train, None])
    (root / "émeu").rename(root / "train")  # the vehicle
    assert summary(open_images(root)) == (["cat", "dog", "train"], [train, None])


def test_a_table_of_something_else_gives_class_folders_no_labels(clean, tmp_path, capsys):
    root = copy(clean, tmp_path, train="photos") / "photos"
    rows = [f"{path.relative_to(root)},By{n % 2}" for n, path in enumerate(root.glob("*/*"))]
    (root / "credits.csv").write_text("\n".join(["filename,author", *rows]), "utf-8")
    assert open_images(root).class_names == NAMES
    assert "a table is not used" in capsys.readouterr().err
    assert open_images(root, columns="filename,author").class_names == ["By0", "By1"]
    with pytest.raises(InputError, match="credits.csv has no header with .* filename and autor"):
        open_images(root, columns="filename,autor")


def test_a_test_folder_among_the_classes_is_no_class(clean, tmp_path):
    root = copy(clean, tmp_path, train="photos") / "photos"
    shutil.copytree(clean / "val/cat", root / "test")
    with pytest.raises(InputError, match="test is named for a split"):
        open_images(root)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [("train", "train/train", "holds class folders"), ("train/cat", "train/cat copy", "a copy of")],
)
def test_a_copy_is_no_class(clean, tmp_path, source, target, message):
    shutil.copytree(clean / source, copy(clean, tmp_path, train="train") / target)
    with pytest.raises(InputError, match=f"{target} .*{message}"):
        open_images(tmp_path)


@pytest.mark.parametrize("make", [make_folders, make_tfrecords])
def test_one_class_is_not_trained_on(tmp_path, make):
    config = presets.configure(model="resnet20", data_dir=str(make(tmp_path, 1, 3, 8, 0)))
    with pytest.raises(InputError, match="all 3 images have the same class"):
        task.create(config).training_data()


def write_tables(clean, root, table, folder, header, row, encoding="utf-8"):
    """Each is a template, which may use {split}. The rows are in reverse order."""
    lines = {}
    for split in ("train", "val"):
        for name, data, label in reversed(examples(clean, split)):
            values = {"split": split, "name": name, "label": label, "root": root}
            path = root / folder.format(**values) / f"{name}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
            lines.setdefault(table.format(**values), [header]).append(row.format(**values))
    for name, rows in lines.items():
        (root / name).parent.mkdir(exist_ok=True)
        data = ("\r\n".join(rows) + "\r\n").encode(encoding)
        (root / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return root


PLAIN = ("{split}.csv", "images", "filename,label", "images/{name}.jpg,{label}")
TABLES = {
    "paths": PLAIN,
    "bare names": ("{split}_labels.csv", "{split}_images", "image,class", "{name}.jpg,{label}"),
    "no suffix": ("{split}Labels.csv", "{split}", "id,breed", "{name},{label}"),
    "split column": ("all.csv", "a/b", "Split;Label;File Name", "{split};{label};{name}.jpg"),
    "split by path": ("all.tsv", "{split}", "path\tlabel", "{split}\\{name}.jpg\t{label}"),
    "in the split": ("{split}/metadata.csv", "{split}", "file_name,label", "{name}.jpg,{label}"),
    "absolute": ("{split}.csv.gz", "i", ",path,label", '0,"{root}/i/{name}.jpg", {label} '),
    "no header": ("{split}.txt", "images", "", "{name}.jpg {label}"),
    "by class": ("{split}.csv", "i/{label}", "Title,\n,\nfile,label", "{name}.jpg,{label}"),
    "json": ("{split}.jsonl", ".", "", '{{"file_name": "{name}.jpg", "label": "{label}"}}'),
    "wide": (*PLAIN, "utf-16"),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_of_labels(clean, tmp_path, name):
    root = write_tables(clean, tmp_path, *TABLES[name])
    (root / "sample_submission.csv").write_text("filename,label\nx.jpg,cat\n")
    data = open_images(root)
    assert (data.format, summary(data)) == ("table", summary(open_images(clean)))


def test_a_table_given_alone_with_its_columns_and_encoding(clean, tmp_path, monkeypatch, capsys):
    row = "{name}.jpg,1,{label}"
    write_tables(clean, tmp_path, "{split}.csv", "i", "Bild,Alter,Tier", row, "cp1252")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="train.csv has no header .* --columns"):
        open_images("train.csv", encoding="cp1252")
    with pytest.raises(InputError, match="train.csv, line 2: the bytes e9 .* --encoding"):
        open_images("train.csv", columns="Bild,Tier")
    names, (train, val) = summary(open_images(clean))
    for path, expected in [("train.csv", [train, None]), ("val.csv", [None, val])]:
        for columns in ("bild,tier", (1, 3)):
            data = open_images(path, columns=columns, encoding="cp1252")
            assert summary(data) == (names, expected)
    assert "6 images beside those that train.csv lists are not used" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("table", "row", "message"),
    [
        ("train", "images/t00.jpg,dog", "line 14: .* 'dog', but 'cat' on line 13"),
        ("train", "images/v00.jpg,cat", r"training \(.*line 14\) and for scoring \(.*line 7"),
        ("train", "images/new.jpg,", "line 14: there is no label"),
        ("train", "images/new.jpg,#N/A", "line 14: there is no label"),
        ("train", "Total,12", r"Total: .*line 14\). No other image has its label"),
        ("train", ",cat", "line 14: no image file"),
        ("train", "images/new.jpg,cat,dog", "line 14: the row has 3 cells"),
        ("train", 'a.jpg,"cat\nb.jpg,dog', "line 14: a quote is left open"),
        ("train", "a.jpg,cat\nb.jpg,cat", r"(?s)2 of its 14 images.*a.jpg.*line 14"),
        ("val", "images/new.jpg,cats", "line 8 has the label 'cats'.* Did you mean cat"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(clean, tmp_path, table, row, message):
    with open(write_tables(clean, tmp_path, *PLAIN) / f"{table}.csv", "a") as file:
        file.write(row)
    with pytest.raises(InputError, match=message):
        open_images(tmp_path)


@pytest.mark.parametrize("content", ["filename\nv00.jpg", "id,filename\n7,v00.jpg"])
def test_a_contests_test_table_is_not_scored(clean, tmp_path, content, capsys):
    (write_tables(clean, tmp_path, *PLAIN) / "val.csv").unlink()
    (tmp_path / "test.csv").write_text(content)
    assert open_images(tmp_path).val is None
    assert "test.csv" in capsys.readouterr().err


def test_no_row_changes_its_split_or_is_left_out_unseen(clean, tmp_path, capsys):
    write_tables(clean, tmp_path, "all.csv", "i", "file,label,set", "{name}.jpg,{label},{split}")
    content = (table := tmp_path / "all.csv").read_text("utf-8")
    table.write_text(content.replace(",val", ",test", 1), "utf-8")
    assert len(open_images(table).val) == 5
    assert "not used: the test rows of all.csv" in capsys.readouterr().err
    table.write_text(content.replace(",val", ",holdout"), "utf-8")
    with pytest.raises(InputError, match="line 14: its split is none of"):
        open_images(table)


def test_names_that_fit_two_folders_are_refused(clean, tmp_path):
    write_tables(clean, tmp_path, "{split}.csv", "big", "file,label", "{name}.jpg,{label}")
    shutil.copytree(tmp_path / "big", tmp_path / "small")
    with pytest.raises(InputError, match="both in .*big and in .*small"):
        open_images(tmp_path)


def test_numbers_as_labels_keep_their_order_and_a_repeated_row_counts_once(clean, tmp_path):
    images = sorted(clean.glob("train/*/*"))
    rows = [
        f"{path},{number:{'.1E' if number % 2 else '.1f'}}" for number, path in enumerate(images)
    ]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label", *rows, rows[0]]))
    data = open_images(tmp_path)
    assert (data.class_names, len(data.train)) == ([str(n) for n in range(12)], 12)


def write_tar(path, files):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as tar:
        for name, data in files:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))


def write_shards(clean, root, format, name, held_out="validation"):
    """Two shards a split, as their publishers' libraries write them."""
    for split, called in [("train", "train"), ("val", held_out)]:
        found = [(key, data, NAMES.index(label)) for key, data, label in examples(clean, split)]
        for number, part in enumerate([found[:5], found[5:]]):
            path = root / name.format(split=called, n=number)
            path.parent.mkdir(parents=True, exist_ok=True)
            WRITERS[format](path, part)
    return root


def write_webdataset(path, part):
    files = [[(f"./{k}.cls", b"%d" % n), (f"./{k}.jpg", data)] for k, data, n in part]
    write_tar(path, [file for example in files for file in example])


def write_with_json(path, part):
    labels = [json.dumps({"width": 8, "label": NAMES[n]}).encode() for _, _, n in part]
    files = [
        [(f"{k}.jpg", data), (f"._{k}.jpg", b"finder"), (f"{k}.json", label)]
        for (k, data, _), label in zip(part, labels, strict=True)
    ]
    write_tar(path, [file for example in files for file in example])


def write_parquet(path, part, labels=("label",)):
    images = [{"bytes": data, "path": key} for key, data, _ in part]
    table = pa.table({"img": images, **dict.fromkeys(labels, [n for _, _, n in part])})
    classes = dict.fromkeys(labels, {"names": NAMES, "_type": "ClassLabel"})
    info = {"info": {"features": {"img": {"_type": "Image"}, **classes}}}
    table = table.replace_schema_metadata({"huggingface": json.dumps(info)})
    pq.write_table(table, path, row_group_size=3)


def write_tfds(path, part):
    records = []
    for key, data, label in part:
        features = (record := tf.train.Example()).features.feature
        for name in ("id", "file_name", "image/filename", "image_name"):
            features[name].bytes_list.value.append(key.encode())
        features["image"].bytes_list.value.append(data)
        features["label"].int64_list.value.append(label)
        records.append(record.SerializeToString())
    write_records(path, records)
    (path.parent / "label.labels.txt").write_text("\n".join(NAMES) + "\n", "utf-8")


WRITERS = {"cls": write_webdataset, "json": write_with_json, "hub": write_parquet}
WRITERS["tfds"] = write_tfds
SHARDS = [
    ("tfds", "pets/1.0.0/pets-{split}.tfrecord-0000{n}-of-00002"),
    ("hub", "data/{split}-0000{n}-of-00002-9f0c.parquet"),
    ("json", "pets1k-{split}-000{n}.tar"),
]


@pytest.mark.parametrize(("format", "name"), SHARDS)
def test_shards_give_the_batches_of_class_folders(clean, tmp_path, raw, format, name):
    data, plain = open_images(write_shards(clean, tmp_path, format, name)), open_images(clean)
    assert (data.class_names, len(data.train)) == (NAMES, 12)
    images, labels = batch_of(plain.val, raw())
    assert batch_of(data.val, raw()) == (images, labels)
    workers = (data.val.for_evaluation(raw(), 2, rank=rank, size=2).dataset for rank in (0, 1))
    parts = [part for dataset in workers for part in dataset.as_numpy_iterator()]
    seen = [pair for x, y in parts for pair in zip(x.tolist(), y.tolist(), strict=True)]
    assert sorted(seen) == sorted(zip(images, labels, strict=True))


@pytest.mark.parametrize(
    ("format", "name"),
    [
        ("hub", "{split}/000{n}.parquet"),
        ("cls", "{split}/shard-00000{n}.tar"),
        ("cls", "{split}-{n}.tar.gz"),
    ],
)
def test_shards_in_other_places_and_numbered_classes(clean, tmp_path, format, name, monkeypatch):
    monkeypatch.setattr(packed, "CACHE_FROM_BYTES", 0)
    root = write_shards(clean, tmp_path, format, name, "test")
    assert summary(open_images(root))[1] == summary(open_images(clean))[1]
    kept = {path: path.stat().st_mtime_ns for path in Path(os.environ["XDG_CACHE_HOME"]).rglob("*")}
    assert summary(open_images(root, NAMES)) == summary(open_images(clean))
    assert kept and all(path.stat().st_mtime_ns == time for path, time in kept.items())
    WRITERS[format](root / name.format(split="train", n=1), [("a", b"other", 2)])
    assert len(open_images(root).train) == 6


@pytest.mark.parametrize(("format", "name"), SHARDS)
def test_a_backup_is_not_read_and_a_missing_shard_is_refused(clean, tmp_path, format, name, capsys):
    expected = summary(open_images(write_shards(clean, tmp_path, format, name)))
    first, second = (tmp_path / name.format(split="train", n=n) for n in (0, 1))
    shutil.copy(first, f"{first}.bak")
    assert summary(open_images(tmp_path)) == expected
    assert f"{first}.bak is taken for a copy" in capsys.readouterr().err
    second.rename(tmp_path / name.format(split="train", n=2))
    with pytest.raises(InputError, match=f"missing, the first being {second.name}"):
        open_images(tmp_path)


def test_a_list_of_shards_shows_that_the_last_is_missing(clean, tmp_path):
    write_shards(clean, tmp_path, "cls", "{split}-{n}.tar")
    info = {"splits": {"train": {"filenames": [f"train-{n}.tar" for n in range(3)]}}}
    (tmp_path / "_info.json").write_text(json.dumps(info))
    with pytest.raises(InputError, match="1 of the 3 shards .* train-2.tar"):
        open_images(tmp_path)


@pytest.mark.parametrize(
    ("format", "name", "size"),
    [("cls", "{split}-{n}.tar", n) for n in (1024, 1100, 1700)]
    + [("cls", "{split}-{n}.tar.gz", 300), ("hub", "{split}-{n}.parquet", 1000)],
)
def test_a_shard_that_is_cut_short_is_refused(clean, tmp_path, format, name, size):
    shard = write_shards(clean, tmp_path, format, name) / name.format(split="train", n=1)
    os.truncate(shard, size)
    with pytest.raises(InputError, match=f"{shard.name} is damaged or cut short"):
        open_images(tmp_path)


@pytest.mark.parametrize(("format", "name"), SHARDS[:2])
def test_an_unlabelled_test_split_is_not_scored(clean, tmp_path, format, name, capsys):
    write_shards(clean, tmp_path, format, name, "test")
    for n in (0, 1):
        WRITERS[format](tmp_path / name.format(split="test", n=n), [("a", b"%d" % n, -1)])
    assert open_images(tmp_path).val is None
    assert "It is not scored" in capsys.readouterr().err


def test_of_two_label_columns_one_must_be_named(clean, tmp_path):
    part = [(key, data, NAMES.index(label)) for key, data, label in examples(clean, "train")]
    write_parquet(tmp_path / "train.parquet", part, ("fine_label", "coarse_label"))
    with pytest.raises(InputError, match="'fine_label', 'coarse_label'.* --columns"):
        open_images(tmp_path)
    found = open_images(tmp_path, columns="img,fine_label").train
    assert found.fingerprint() == open_images(clean).train.fingerprint()


@pytest.mark.parametrize("place", ["all-{}.parquet", "train-{}.parquet", "train/{}.parquet"])
def test_parquet_rows_name_their_splits(clean, tmp_path, place):
    rows = [
        {"image": data, "label": label, "subset": own}
        for split, own in [("train", "train"), ("val", "test"), ("val", "validation")]
        for _, data, label in examples(clean, split)[own == "test" :]
    ]
    for number, part in enumerate([rows[:5], rows[5:]]):
        (path := tmp_path / place.format(number)).parent.mkdir(exist_ok=True)
        pq.write_table(pa.Table.from_pylist(part), path)
    assert summary(open_images(tmp_path)) == summary(open_images(clean))
    pq.write_table(pa.Table.from_pylist(rows[-6:]), alone := tmp_path / "alone.pq")
    assert summary(open_images(alone))[1] == [None, summary(open_images(clean))[1][1]]
    pq.write_table(pa.Table.from_pylist([*rows[5:], {**rows[0], "subset": None}]), path)
    with pytest.raises(InputError, match=r"1.parquet, row \d+: its split is none of"):
        open_images(tmp_path)


@pytest.mark.parametrize("folder", ["HAM10000_images_part_{}", "images_00{}/images"])
@pytest.mark.parametrize("cuts", [[6], [11], [1, 2]])
def test_a_tables_images_may_lie_in_several_parts(clean, tmp_path, write, folder, cuts):
    rows = ["lesion_id,image_id,dx,age"]
    for number, (key, data, label) in enumerate(examples(clean, "train")):
        part = 1 + sum(number >= cut for cut in cuts)
        write(tmp_path / folder.format(part) / f"{key}.jpg", data)
        rows.append(f"L{number},{key},{label},50")
    (table := tmp_path / "metadata.csv").write_text("\n".join(rows), "utf-8")
    expected = NAMES, [open_images(clean).train.fingerprint(), None]
    assert summary(open_images(tmp_path, columns="image_id,dx")) == expected
    with pytest.raises(InputError, match="metadata.csv has no header .*'dx'.* --columns"):
        open_images(tmp_path)
    table.write_text("\n".join(rows).replace(",dx,", ",label,"), "utf-8")
    assert summary(open_images(tmp_path)) == expected
