"""The old scripts' command lines: what they become, and what they print."""

# ruff: noqa: E501  (a case a line)

import json
import re
import shlex
import sys

import jobs
import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from kerasperf.cli import parsing
from kerasperf.cli.legacy import command as legacy_command, flags, lines as legacy_lines
from kerasperf.cli.main import main
from kerasperf.distribute.cluster.placement import Placement
from kerasperf.distribute.launch import launcher
from kerasperf.models import registry
from kerasperf.runs import optimization, presets
from kerasperf.runtime.errors import InputError

pytestmark = pytest.mark.integration

NVIDIA = (
    "--mode=training_benchmark --use_xla --warmup_steps 200 --num_iter 500 --iter_unit batch "
    "--batch_size 256 --results_dir=out --use_tf_amp --use_static_loss_scaling --loss_scale=128"
)
CNN = (
    "--data_format=NCHW --batch_size=128 --num_batches=100 --model=resnet50 --optimizer=sgd "
    "--variable_update=replicated --all_reduce_spec=nccl --use_fp16=True --nodistortions "
    "--local_parameter_device=gpu --num_gpus=8 --display_every=10"
)
TIMING, TRAINING = "--mode=training_benchmark --batch_size=8", "--batch_size=64 --data_dir=d"
# Makes resnet20 one block deep, since tracing it is most of a short run's time.
SHRINK = "from kerasperf.models.registry import MODELS; MODELS['resnet20'].shape['depths'] = (1,)"
V15 = "--model=resnet50_v1.5"


@pytest.fixture(autouse=True)
def _no_gpu_in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(launcher, "visible_gpus", list)


def translated(line):
    """The command and the flags that a shell and kerasperf make of the printed equivalent."""
    new = flags.translate(shlex.split(line))
    words = shlex.split(str(new))
    command, *arguments = words[words.index("kerasperf") + 1 :]
    return {"command": command, **parsing.parse(command, arguments)[0]}, new.notices


# fmt: off
@pytest.mark.parametrize(("line", "expected"), [
    (NVIDIA, {"command": "benchmark", "model": "resnet50", "batch_size": 256, "steps": 500, "warmup_steps": 200, "xla": True, "precision": "mixed_float16", "loss_scale": 128, "results_dir": "out", "learning_rate": 0.1}),
    (CNN, {"command": "benchmark", "model": "resnet50", "batch_size": 128, "steps": 110, "warmup_steps": 10, "workers": 8, "xla": False, "loss_scale": 128, "momentum": 0, "learning_rate": 0.512, "data_format": None}),
    (TIMING, {"precision": "float32", "xla": False, "warmup_steps": 50, "steps": 1, "mixup": 0}),
    (TIMING, {"momentum": 0.9, "weight_decay": 1e-4, "label_smoothing": 0, "results_dir": None}),
    (f"{TIMING} --amp", {"loss_scale": "dynamic"}),
    (f"{TIMING} --amp --static_loss_scale -1", {"loss_scale": "dynamic"}),
    (f"{TIMING} --amp --use_static_loss_scaling", {"loss_scale": 256}),
    (f"{TIMING} --amp --loss_scale=8 --nouse_static_loss_scaling", {"loss_scale": "dynamic"}),
    (f"{TIMING} --loss_scale=8", {"loss_scale": None}),
    (f"{TIMING} --xla --nouse_xla --amp=false", {"xla": False, "precision": "float32"}),
    (f"{TIMING} --iter_size 4 --num_gpus 2", {"accumulation_steps": 4, "learning_rate": 0.025}),
    ("--mode inference_benchmark --batch_size 1", {"command": "benchmark", "forward_only": True}),
    (f"{TRAINING} --num_iter=50", {"command": "train", "epochs": 50, "results_dir": "."}),
    (f"{TRAINING} --use_cosine --model_dir=m", {"lr_schedule": "cosine", "results_dir": "m"}),
    (f"{TRAINING} --mode=evaluate", {"command": "evaluate", "data_dir": "d", "batch_size": 64}),
    ("--mode=predict --to_predict=a.jpg", {"command": "predict", "input": "a.jpg"}),
    (V15, {"batch_size": 64, "steps": 110, "precision": "float32", "weight_decay": 4e-5}),
    ("--model inception3", {"batch_size": 32, "learning_rate": 0.005, "lr_warmup_steps": 0}),
    (f"{V15} --use_fp16 True --fp16_enable_auto_loss_scale", {"loss_scale": "dynamic"}),
    (f"{V15} --use_fp16 --fp16_vars", {"precision": "float16", "loss_scale": 128}),
    (f"{V15} --num_gpus=2 --variable_update=parameter_server", {"shard_optimizer": True}),
    (f"{V15} --num_gpus=2 --variable_update=replicated", {"shard_optimizer": None}),
    (f"{V15} --optimizer=momentum", {"momentum": 0.9, "nesterov": True}),
    (f"{V15} --num_gpus=4 --init_learning_rate=0.1", {"learning_rate": 0.1}),
    (f"{V15} --num_gpus=4 --init_learning_rate=0.1 --variable_update=replicated", {"learning_rate": 0.4}),
    (f"{V15} --num_gpus=4 --init_learning_rate=0.1 --variable_update=collective_all_reduce", {"learning_rate": 0.4}),
    (f"{V15} --num_gpus=4 --variable_update=horovod", {"learning_rate": 0.512}),
    (f"{V15} --num_gpus=4 --variable_update=horovod --optimizer=adam", {"learning_rate": 0.128}),
    (f"{V15} --num_gpus=2 --num_intra_threads=8 --num_inter_threads=0", {"intra_op_threads": 4, "inter_op_threads": None}),
    (f"{V15} --data_dir=d --train_dir=t --num_epochs=2", {"command": "train", "epochs": 2}),
    (f"{V15} --data_dir=d --train_dir=t --eval", {"command": "evaluate", "results_dir": "t"}),
    (f"{V15} --data_dir=\"it's a $(dir); *\"", {"data_dir": "it's a $(dir); *"}),
])
# fmt: on
def test_translation(line, expected):
    found, _ = translated(line)
    assert {name: found.get(name) for name in expected} == expected


@pytest.mark.parametrize("name", ["sgd", "momentum", "adam", "rmsprop"])
def test_each_optimizer_can_be_built(name):
    found, _ = translated(f"{V15} --optimizer={name}")
    config = presets.configure(**{key: found[key] for key in found if key != "command"})
    assert optimization.create_optimizer(config, 10, 10) is not None


def test_the_step_schedule_counts_epochs_whatever_the_length():
    found, _ = translated(f"{TRAINING} --num_iter=70 --lr_init=0.4")
    config = presets.configure(**{key: found[key] for key in found if key != "command"})
    schedule = optimization.create_schedule(config, config.learning_rate, 700, 10)
    rates = [float(schedule(step)) for step in (24, 299, 300, 599, 600, 699)]
    assert rates == pytest.approx([0.05, 0.1, 0.01, 0.01, 0.001, 0.001])


def test_each_flag_without_meaning_gets_one_notice():
    _, notices = translated(f"{CNN} --variable_update=distributed_replicated")
    named = sorted(re.match(r"--\w+", text)[0] for text in notices)
    assert " ".join(named) == (
        "--all_reduce_spec --data_format --local_parameter_device --model --num_gpus "
        "--variable_update"
    )
    assert translated(NVIDIA)[1] == translated(V15)[1] == []
    assert translated(f"{V15} --variable_update=parameter_server")[1] == []


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{V15} --fp16_vars", "--fp16_vars needs --use_fp16"),
        ("--model=vgg16", "--model=vgg16 cannot be honoured"),
        ("--num_batches=5", "--model=trivial cannot be honoured"),
        ("--model=resnet50 --data_dir=d --train_dir=t", "is v1 in tf_cnn_benchmarks"),
        (f"{V15} --variable_update=independent --num_gpus=2", "independent cannot be honoured"),
        (f"{V15} --distortions --data_dir=d", "--distortions cannot be honoured"),
        (f"{V15} --num_epochs=nan", "--num_epochs=nan: it must be a number"),
        (f"{V15} --num_gpus=0", "--num_gpus=0: it must be an integer"),
        (f"{V15} --use_fp16=perhaps", "it must be true or false"),
        (f"{V15} --optimizer=sdg", "Did you mean sgd"),
        (f"{V15} --num_batchs=5", "Did you mean --num_batches"),
        (f"{V15} --epochs=5", "needs a command"),
        (f"{V15} benchmark", "A command comes before the flags"),
        (f"{V15} --batch_size", "--batch_size needs a value"),
        (f"{V15} --nobatch_size", "--nobatch_size is not among"),
        (f"{TIMING} --use_fp16", "Give the flags of one script"),
        (f"{TIMING} --arch=resnext101-32x4d", "cannot be honoured"),
        (f"{TRAINING} --weight_init=fan_out", "another model"),
        (f"{TRAINING} --run_iter=3", "--run_iter=3 cannot be honoured"),
        ("--mode=train --batch_size=8", "needs --data_dir"),
        ("--mode=training_benchmark", "needs --batch_size"),
    ],
)
def test_refusal(line, message, capsys):
    assert main(shlex.split(line)) == 2
    assert re.fullmatch(f"kerasperf: error: .*{re.escape(message)}.*\n", capsys.readouterr().err)


def test_on_gpus(monkeypatch):
    monkeypatch.setattr(launcher, "visible_gpus", lambda: ["0", "1"])
    assert translated(V15)[0]["data_format"] == "channels_first"
    assert "data_format" not in translated(TIMING)[0]
    on_cpu = flags.translate([V15, "--device=cpu"])
    assert str(on_cpu).startswith("CUDA_VISIBLE_DEVICES= kerasperf ")
    assert "data_format" not in on_cpu.flags
    with pytest.raises(InputError, match="8 workers need a GPU each, and this host has 2"):
        legacy_command.run(CNN.split())


def test_a_launchers_ranks_are_the_workers(monkeypatch):
    monkeypatch.setattr(flags, "discover", lambda: Placement("mpirun", 0, 4, 0, 4))
    assert translated(NVIDIA)[0]["learning_rate"] == 0.4
    found, notices = translated(CNN)
    assert "workers" not in found
    assert any("the 4 ranks that mpirun started" in text for text in notices)


def test_a_benchmark_keeps_the_record_of_the_one_before(tmp_path):
    for folder in ("out", "out/run-2"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "summary.json").touch()
    assert translated(NVIDIA)[0]["results_dir"] == "out/run-3"


def test_the_command_line_wins_over_a_flagfile(tmp_path):
    (tmp_path / "f").write_bytes(b"\xef\xbb\xbf--model=inception3\r\n--batch_size 4\r\n")
    found, _ = translated("--batch_size=2 --flagfile f")
    assert (found["model"], found["batch_size"]) == ("inception3", 2)


def test_a_steps_line_has_that_steps_own_losses(tmp_path, capsys):
    targets = np.float32([1e4, 1, 2, np.inf, 3, 5])[:, None]  # the mean can never recover
    data = tf.data.Dataset.from_tensor_slices((np.zeros((6, 1), "f"), targets)).batch(1)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    model.set_weights([np.float32([[2]])])
    model.compile(keras.optimizers.SGD(0.25), "mae")
    lines = legacy_lines.NvidiaLines(legacy_lines.Display(1, 1, 2, 0.5), "train", tmp_path / "log")
    means = []
    keep = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: means.append(logs["loss"]))
    model.fit(data, callbacks=[*legacy_command.printers_of(lines), keep], verbose=0, shuffle=False)
    form = (
        r"DLL \S+ \S+ - \(0, (\d)\) imgs_per_sec : \S+  cross_entropy : (\S+)  l2_loss : 1.0  "
        r"total_loss : (\S+)  learning_rate : 0.25 \n"
    )
    assert re.findall(form, capsys.readouterr().out) == [("2", "2.0", "3.0"), ("4", "3.0", "4.0")]
    assert means == pytest.approx(np.cumsum(targets) / np.arange(1, 7))


def test_the_figures_follow_the_scripts_formulas(tmp_path, capsys):
    display = legacy_lines.Display(5, 10, 3, 0)
    cnn = legacy_lines.CnnLines(display, "total_loss", 2)
    nvidia = legacy_lines.NvidiaLines(display, "training_benchmark", tmp_path / "log")
    cnn.seconds = nvidia.seconds = [1.0, 0.5, 0.25]
    assert [step - 9 for step in range(10, 17) if cnn.shows(step)] == [1, 3, 6]
    cnn.show(0, 12, legacy_lines.Losses(1, 0.5, 0))
    nvidia.finish({"metrics": {}})
    first, second = capsys.readouterr().out.splitlines()
    assert first == "3\timages/sec: 17.1 +/- 7.2 (jitter = 14.8)\t1.500"
    assert second.endswith(f" - () train_throughput : {35 / 3} images/s")


@pytest.mark.parametrize(("warmup", "rate"), [(0, 14.0), (2, 16.0), (50, 14.0)])
def test_an_evaluations_rate_is_that_of_its_whole_warm_batches(tmp_path, capsys, warmup, rate):
    lines = legacy_lines.NvidiaLines(legacy_lines.Display(4, warmup, 1, 0), "evaluate", tmp_path / "log")
    lines.evaluation_seconds = [9.0, 0.5, 0.25, 0.25, 0.25, 0.001]
    lines.finish({"metrics": {}})
    assert capsys.readouterr().out.endswith(f" - () eval_throughput : {rate} images/s\n")


@pytest.mark.usefixtures("restored_process")
def test_nvidias_line_runs_and_its_equivalent_gives_the_same(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(registry.MODELS["resnet20"].shape, "depths", (1,))
    small = "--model=resnet20 --batch_size 2 --warmup_steps 1 --num_iter 4 --display_every 1"
    assert main(f"{NVIDIA} {small} --noxla --image_size=8".split()) == 0
    out, err = capsys.readouterr()
    rates = [float(rate) for rate in re.findall(r"imgs_per_sec : (\S+)", out)]
    mean = float(re.search(r"\(\) train_throughput : (\S+) images/s\n$", out)[1])
    assert len(rates) == 3
    assert mean == pytest.approx(np.mean(rates))
    logged = (tmp_path / "out/log.json").read_text().splitlines()[-1]
    assert json.loads(logged.removeprefix("DLLL "))["data"] == {"train_throughput": mean}

    _, *equivalent = shlex.split(re.search(r"equivalent command is: (.*)", err)[1])
    assert main([*equivalent, "--results_dir=same"]) == 0
    old, new = (json.loads((tmp_path / n / "summary.json").read_text()) for n in ("out", "same"))
    assert {**old["config"], "results_dir": None} == {**new["config"], "results_dir": None}
    assert old["metrics"]["loss"] == pytest.approx(new["metrics"]["loss"], rel=1e-4)


@pytest.mark.usefixtures("restored_process")
def test_nvidias_modes_train_evaluate_and_time_inference(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(registry.MODELS["resnet20"].shape, "depths", (1,))
    for name in ("train/a", "train/b", "val/a", "val/b"):
        (tmp_path / "d" / name).mkdir(parents=True)
        Image.new("RGB", (8, 8), "red" if name.endswith("/a") else "blue").save(f"d/{name}/0.png")
    Image.new("RGB", (8, 8), "red").save("d/val/a/1.png")
    line = "--model=resnet20 --batch_size=1 --data_dir=d --results_dir=r --warmup_steps=1 "
    line += "--display_every=1 --image_size=8 --num_iter=2 --mode="
    outputs = []
    for mode in ("train_and_evaluate", "evaluate", "inference_benchmark"):
        assert main(f"{line}{mode}".split()) == 0
        outputs.append(capsys.readouterr().out)
    assert re.findall(r"- \((\d, \d)\) imgs_per_sec", outputs[0]) == ["0, 1", "1, 2", "1, 3"]
    top1 = json.loads((tmp_path / "r/summary.json").read_text())["metrics"]["top1"]
    assert all(f"() top1_accuracy : {top1}  top5_accuracy : 1.0" in out for out in outputs[:2])
    assert outputs[2].count("total_ips") == 3
    assert [out.count("() eval_throughput : ") for out in outputs] == [1, 1, 1]


def test_num_gpus_starts_workers(tmp_path):
    small = "--model=resnet20 --batch_size=2 --num_batches=4 --num_warmup_batches=1 --num_gpus=2"
    more = "--display_every=2 --nouse_fp16 --image_size=8 --results_dir=out --profile_steps=3:3"
    command = [sys.executable, "-m", "kerasperf", *f"{CNN} {small} {more}".split()]
    (tmp_path / "sitecustomize.py").write_text(SHRINK)
    done = jobs.finish(jobs.start(command, {"PYTHONPATH": str(tmp_path)}))
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("equivalent command") == done.stderr.count("--all_reduce_spec") == 1
    form = r"^(\d+)\timages/sec: [\d.]+ \+/- [\d.]+ \(jitter = [\d.]+\)\t\d\.\d{3}$"
    assert done.stdout.startswith("Step\tImg/sec\ttotal_loss\n")
    assert re.findall(form, done.stdout, re.M) == ["1", "2", "4"]
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert summary["workers"] == 2
    total = f"total images/sec: {summary['samples_per_second']:.2f}"
    assert done.stdout.splitlines()[-3:] == ["-" * 64, total, "-" * 64]

    # The same job shows that each rank is traced, and that Horovod's timeline is switched on.
    assert len(list(tmp_path.glob("out/timeline/rank*/steps-3-3.trace.json.gz"))) == 2
    if summary["engine"] == "horovod":
        events = json.loads((tmp_path / "out/timeline/rank0/steps-3-3.horovod.json").read_text())
        assert "ALLREDUCE" in {event.get("name") for event in events}
