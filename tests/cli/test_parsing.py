import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import example, given, strategies as st

from kerasperf import InputError, models
from kerasperf.cli import commands, flagfiles
from kerasperf.cli.flag_table import FLAGS, GROUPS
from kerasperf.cli.main import COMMANDS, main
from kerasperf.cli.parsing import arguments_for, parse
from kerasperf.runs import presets
from kerasperf.runs.config import RunConfig

CARDS = Path(__file__).parents[2] / "models"
CLEAN = "# A comment\n--model=resnet20\n\n--data_dir=my données#1/x\n--noxla\n--epochs=3\n"
EXPECTED = {"model": "resnet20", "data_dir": "my données#1/x", "xla": False, "epochs": 3}


def parsed(*arguments, command="train"):
    return parse(command, [str(argument) for argument in arguments])[0]


def test_the_command_line_wins_wherever_the_flagfile_stands(tmp_path):
    (tmp_path / "a").write_text("--model=resnet20\n--epochs=3\n--seed=1\n--forward_only\n")
    (tmp_path / "b").write_text("--flagfile=a\n--seed=2\n")
    file, flags = f"--flagfile={tmp_path / 'b'}", ["--steps", "5", "--model=resnet50"]
    expected = {"model": "resnet50", "steps": 5, "seed": 2}
    assert parsed(file, *flags) == parsed(*flags, file) == expected


@given(
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(
        [
            "{}={}",
            "  {}={}\t",
            "{} {}",
            "{} = {}",
            '{}="{}"',
            "{}={} \\",
            "{}='{}' # the 'why'",
            "{}={}  #why",
        ]
    ),
    st.booleans(),
)
def test_a_flagfile_as_people_save_it(tmp_path, encoding, line_end, form, ends_with_newline):
    lines = [form.format(*line.split("=")) if "=" in line else line for line in CLEAN.splitlines()]
    (tmp_path / "f").write_bytes(
        (line_end.join(lines) + line_end * ends_with_newline).encode(encoding)
    )
    assert parsed(f"--flagfile={tmp_path / 'f'}") == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            b"--model=resnet20\n--epochz=3",
            "f, line 2: There is no flag --epochz. Did you mean --epochs",
        ),
        (b"\n\n--epochs=three", "f, line 3: --epochs=three: it must be a whole number"),
        (b"model: resnet20", "f, line 1: expected --flag=value"),
        (b"--data_dir=a --epochs=3", "f, line 1: a line holds one flag"),
        (b"#\n--data_dir=caf\xe9", "f, line 2: the bytes e9 are not valid UTF-8"),
        (b"--flagfile=a\0b", "f, line 1: a zero byte is not text"),
        (b"--flagfile=f", "includes itself"),
        (b"--flagfile=gone", "Cannot read .*gone: No such file"),
        (b"#" * (flagfiles.MAX_BYTES + 1), "over the limit of 1 MiB"),
        (b"--data_dir=" + b" " * 500_000 + b"a", "line 1: a line may hold at most"),
    ],
    ids=range(10),
)
def test_a_bad_flagfile_is_named_with_its_line(tmp_path, content, message):
    (tmp_path / "f").write_bytes(content)
    with pytest.raises(InputError, match=message):
        parsed(f"--flagfile={tmp_path / 'f'}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "Did you mean train?"),
        ("train --model=resnet5", "Did you mean resnet50?"),
        ("train --model=resnet20 --batch-size=3", "Did you mean --batch_size?"),
        ("train --model=resnet20 --forward_only", "a flag of benchmark"),
        ("train --model=resnet20 --epochs=1 --steps=1", "one of --epochs and --steps"),
        ("train --model=resnet20 --precision=float64", "mixed_float16"),
        ("train --model=resnet20 --batch_size=0", "at least 1"),
        ("train --model=resnet20 --learning_rate=nan", "finite"),
        ("train --model=resnet20 --loss_scale=-1", "positive"),
        ("train --model=resnet20 --data_dir=", "needs a value"),
        ("train --model=resnet20 --xla false", "Unexpected argument 'false'"),
        ("train --model=resnet20 --train_source=a", "--train_source does not apply to resnet20"),
        ("benchmark --model=transformer_tiny --data_dir=a", "--data_dir does not apply"),
        ("benchmark --model=resnet20 --workers=0", "at least 1"),
        ("train --flagfile=~nobody-here/f", "Cannot read ~nobody-here/f"),
        ("evaluate --results_dir=~nobody-here/" + "x" * 300, "no finished run"),
        ("train --model=transformer_tiny --epsilon=0", "must be above 0"),
        ("benchmark", "Give --model"),
        ("evaluate --results_dir=nowhere", "nowhere: no finished run"),
        ("benchmark --model=resnet20 --repeats=2", "needs a --results_dir"),
        ("benchmark --model=resnet20 --repeats=0", "at least 1"),
        ("tune", "Give --model"),
        ("tune --model=resnet20 --time_budget=nan", "above 0"),
        ("tune --model=resnet20 --search=batchsize", "Did you mean batch_size?"),
        ("compare a", "Give A and B"),
        ("compare a b --threshold=5", "0.05 for 5%"),
        ("compare nowhere b", "nowhere: cannot read runs"),
        ("report", "Give the results folders"),
        ("launch --workers=2 missing.py", "missing.py: there is no such script"),
    ],
)
def test_bad_arguments_give_one_message_and_code_2(arguments, message, capsys):
    assert main(arguments.split()) == 2
    captured = capsys.readouterr()
    assert message in captured.err and captured.err.count("\n") == 1 and not captured.out


def test_a_launched_script_keeps_its_own_flags():
    flags, rest = parse("launch", ["--workers", "2", "train.py", "--workers=9", "--help"])
    assert (flags, rest) == ({"workers": 2}, ["train.py", "--workers=9", "--help"])


def test_flags_may_stand_among_other_arguments():
    found = parse("compare", ["a", "--threshold", "0.1", "b", "--", "--c"])
    assert found == ({"threshold": 0.1}, ["a", "b", "--c"])


def test_values_become_arguments_again():
    values = {"xla": False, "onednn": True, "loss_scale": None, "epsilon": 1e-9, "data_dir": "a=b"}
    assert parsed(*arguments_for(values)) == values


@given(
    st.lists(st.sampled_from([*" #'\\=é\t", " --xla", "$(x)", "\u2028"]), min_size=1).map("".join)
)
@example('"a" # b')
@example("a \\")
def test_a_written_line_is_read_back_as_the_same_text(tmp_path, path):
    (tmp_path / "f").write_text(flagfiles.line_for(f"--data_dir={path}"), encoding="utf-8")
    assert parsed(f"--flagfile={tmp_path / 'f'}") == {"data_dir": path}


@pytest.mark.parametrize("path", ["a\n--xla", "a\rb", "a' #\" #", "caf\udce9"], ids=range(4))
def test_a_value_that_no_line_can_hold_is_refused(path):
    with pytest.raises(InputError, match="cannot hold"):
        flagfiles.line_for(f"--data_dir={path}")


def test_help_lists_a_commands_own_flags_and_loads_no_tensorflow():
    program = (
        "import sys; from kerasperf.cli.main import main\n"
        f"for command in {list(COMMANDS)}: main([command, '--help'])\n"
        "assert not {'tensorflow', 'keras'} & set(sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    helps = dict(zip(COMMANDS, done.stdout.split("usage: ")[1:], strict=True))
    assert "--input" in helps["predict"] and "--epochs" not in helps["predict"]
    assert "--epochs" in helps["train"] and "--input" not in helps["train"]


def test_every_flag_has_somewhere_to_go():
    homes = {field.name for field in dataclasses.fields(RunConfig)} | commands.INIT_ARGUMENTS
    used_by_commands = {"input", "workers", "isolate", "all_output", "mpi", "nccl", "force"}
    used_by_commands |= {"backend", "output", "max_restarts", "min_workers", *GROUPS["Measuring"]}
    used_by_commands |= {"checkpoint", "format"}
    assert set(FLAGS) - homes == used_by_commands


@pytest.mark.parametrize("model", models.names())
def test_each_model_has_a_card_and_flagfiles_that_work(model):
    assert (CARDS / model / "README.md").exists()
    files = {path.stem: path for path in (CARDS / model).glob("*.flags")}
    assert {"train", "benchmark"} <= set(files)
    for name, path in files.items():
        flags = parsed(
            f"--flagfile={path}", command="benchmark" if name == "benchmark" else "train"
        )
        assert presets.configure(**flags).model == model
