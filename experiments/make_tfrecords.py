"""Converts class folders to ImageNet-style TFRecords, without re-encoding any image.

python experiments/make_tfrecords.py --data_dir=FOLDERS --output_dir=RECORDS
"""

import math
import random
import sys
from collections.abc import Sequence
from pathlib import Path

from absl import app, flags

import kerasperf as kp
from kerasperf.runtime.errors import InputError
from kerasperf.runtime.files import check_writable, written_whole
from kerasperf.runtime.notices import notice, printable
from kerasperf.runtime.storage.paths import Location, checked, location, names_in

DATA_DIR = flags.DEFINE_string("data_dir", None, "Holds train/ and val/.", required=True)
OUTPUT_DIR = flags.DEFINE_string("output_dir", None, "Gets the TFRecords.", required=True)
PER_FILE = flags.DEFINE_integer("images_per_file", 1250, "At most this many.", lower_bound=1)
FIRST_LABEL = flags.DEFINE_integer("first_label", 1, "ImageNet's is 1.", 0, 1)


def serialize(path: str, label: int, name: str) -> bytes:
    import tensorflow as tf

    example = tf.train.Example()
    features = example.features.feature
    features["image/encoded"].bytes_list.value.append(location(path).read_bytes())
    features["image/filename"].bytes_list.value.append(printable(Path(path).name).encode())
    features["image/class/label"].int64_list.value.append(label)
    features["image/class/synset"].bytes_list.value.append(name.encode())
    features["image/class/text"].bytes_list.value.append(name.encode())
    return example.SerializeToString()


def convert(data_dir: str, output: Location, per_file: int, first_label: int) -> None:
    import tensorflow as tf

    from kerasperf.data.images.folders import ClassFolders
    from kerasperf.data.images.layout import find_splits
    from kerasperf.data.tables import Hints

    stored = find_splits(data_dir, Hints())
    listings = {split: found for split, found in stored.items() if isinstance(found, ClassFolders)}
    if len(listings) < len(stored):
        raise InputError(f"{data_dir} is not laid out as class folders.")
    names = next(iter(listings.values())).names()
    if any("-of-" in name for name in names_in(output)):
        raise InputError(f"{output} holds TFRecords already, which would mix with the new ones.")
    labelled = {split: found.labelled(names, data_dir) for split, found in listings.items()}
    check_writable(output)
    for split, (paths, labels, broken) in labelled.items():
        for index, cause in broken.items():
            notice(f"skipping {paths[index]}: {cause}.")
        order = [index for index in range(len(paths)) if index not in broken]
        random.Random(0).shuffle(order)  # for readers that shuffle only within a buffer
        count = math.ceil(len(order) / per_file)
        prefix = "train" if split == "train" else "validation"
        for shard in range(count):
            path = output.resolve() / f"{prefix}-{shard:05d}-of-{count:05d}"
            with written_whole(path) as partial, tf.io.TFRecordWriter(str(partial)) as writer:
                for index in order[shard::count]:
                    label = labels[index]
                    writer.write(serialize(paths[index], label + first_label, names[label]))
        print(f"{prefix}: images {len(order)}, classes {len(names)}, files {count}")


def main(argv: Sequence[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"Unexpected arguments: {' '.join(argv[1:])}")
    kp.init(precision="float32")
    try:
        data_dir, output = checked(DATA_DIR.value), location(OUTPUT_DIR.value)
        convert(data_dir, output, PER_FILE.value, FIRST_LABEL.value)
    except (InputError, OSError) as error:
        print(printable(str(error)), file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    app.run(main)
