import subprocess
import sys

import pytest

import kerasperf as kp


def test_the_names_are_known_without_keras():
    script = (
        "import sys, kerasperf.models as models\n"
        "print(*models.names())\n"
        "assert not {'keras', 'tensorflow'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert {"resnet20", "resnet50", "resnet101", "resnet152", "inception3"} <= {
        *done.stdout.split()
    }


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("resnet-50", {}, "Did you mean resnet50"),
        ("ResNet50", {}, "Did you mean resnet50"),
        ("resnet20", {"num_classes": 3}, "Did you mean classes"),
        ("resnet20", {"depths": (1, 1, 1)}, "takes the overrides classes, "),
        ("resnet20", {"classes": 0}, "`classes` must be a whole number"),
        ("resnet20", {"image_size": (32, 32)}, "`image_size` must be a whole number"),
        ("resnet20", {"data_format": "channel_first"}, "Did you mean channels_first"),
        ("resnet20", {"pretrained": "a/b"}, "works with resnet50"),
        ("inception3", {"image_size": 74}, "at least 75"),
        ("jasper_tiny", {"conv_layout": "BCFT"}, "takes the overrides classes, features, "),
        ("jasper_tiny", {"classes": 1}, "`classes` must be a whole number of at least 2"),
        ("jasper_tiny", {"width": 0}, "`width` must be a factor above 0"),
        ("jasper_tiny", {"dropout": 1}, "`dropout` must be at least 0 and under 1"),
        ("deepspeech2_small", {"conv_layout": "bcft"}, "Did you mean BCFT"),
    ],
)
def test_a_mistake_is_named(name, overrides, message):
    with pytest.raises(kp.InputError, match=message):
        kp.models.create(name, **overrides)
