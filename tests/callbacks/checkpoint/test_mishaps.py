"""`Checkpoint` under signals, stops, a full disk and bad arguments."""

import os
import signal
import threading

import keras
import pytest
import toy
from stopped_fits import At, X, Y, bits, fit, names, new_model, plain_model

import kerasperf as kp
from kerasperf.runtime import background

pytestmark = [pytest.mark.backends, pytest.mark.integration]


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)]
)
def test_a_signal_saves_that_step_and_exits(tmp_path, capsys, number, error):
    before = signal.getsignal(number)
    callbacks = [kp.callbacks.Checkpoint(tmp_path), At(2, 2, lambda: os.kill(os.getpid(), number))]
    with pytest.raises(error):
        fit(plain_model(), epochs=3, callbacks=callbacks)
    assert names(tmp_path) == ["step-00000008-epoch-0001"]
    assert "saved step 8" in capsys.readouterr().err and signal.getsignal(number) == before


def test_a_second_ctrl_c_does_not_wait_for_the_save(tmp_path):
    twice = At(1, 2, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        fit(plain_model(), callbacks=[kp.callbacks.Checkpoint(tmp_path), twice])
    assert not names(tmp_path)


def test_a_fit_that_raised_between_epochs_holds_no_signal_back(tmp_path):
    failing = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit(plain_model(), callbacks=[kp.callbacks.Checkpoint(tmp_path), failing])
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_stop_within_an_epoch_can_be_resumed_on_another_thread(tmp_path):
    whole, model, steps = plain_model(), plain_model(), At()
    fit(whole, epochs=2)
    stop = At(1, 4, lambda: setattr(model, "stop_training", True))
    fit(model, epochs=2, callbacks=[kp.callbacks.Checkpoint(tmp_path), stop])
    options = {"epochs": 2, "callbacks": [kp.callbacks.Checkpoint(tmp_path), steps]}
    thread = threading.Thread(target=fit, args=(model,), kwargs=options)
    thread.start()
    thread.join()
    assert steps.seen[0] == (1, 5) and bits(model) == bits(whole)


def test_the_clock_waits_for_an_update_to_be_whole(tmp_path):
    checkpoint = kp.callbacks.Checkpoint(tmp_path, "0.000001s", keep=9)
    fit(new_model(accumulation_steps=2), callbacks=checkpoint)
    assert [int(name.split("-")[1]) for name in names(tmp_path)] == [2, 4, 6]


def test_another_run_is_refused_with_the_difference(tmp_path):
    def train(model, batch_size=4, **settings):
        checkpoint = kp.callbacks.Checkpoint(tmp_path, settings={"crop": (8, 8), **settings})
        toy.fit(model, X, Y, batch_size=batch_size, epochs=2, callbacks=[checkpoint])

    train(plain_model())
    stored = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(kp.InputError, match=r"crop was \[8, 8\] and is 9"):
        train(plain_model(), crop=9)
    with pytest.raises(kp.InputError, match="epoch on 1 worker was 6 and is 3"):
        train(plain_model(), batch_size=8)
    wider = toy.dense_model(keras.layers.Dense(7))
    wider.compile("adam", "mse")
    with pytest.raises(kp.InputError, match="the optimizer was SGD and is Adam"):
        train(wider)
    wider.compile("sgd", "mse")
    with pytest.raises(kp.InputError, match="its weights have 4 variables, and these have 6"):
        train(wider)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == stored


def test_a_full_disk_loses_neither_the_run_nor_a_checkpoint(tmp_path, monkeypatch, capsys):
    def full(*_):
        raise OSError(28, os.strerror(28))

    fill = At(1, 3, lambda: (background.finish(), monkeypatch.setattr(os, "fsync", full)))
    fit(plain_model(), callbacks=[kp.callbacks.Checkpoint(tmp_path, 2), fill])
    assert len(fill.seen) == 6 and "No space left on device" in capsys.readouterr().err
    assert sorted(os.listdir(tmp_path)) == [".lock", "step-00000002-epoch-0000.npz"]


@pytest.mark.parametrize(
    "arguments",
    [
        *({"every": every} for every in (0, -1, 1.5, True, "0s", "ten", "5d", None)),
        *({"keep": 0}, {"mode": "auto"}, {"settings": {"model": object()}}),
    ],
)
def test_bad_arguments_are_named(tmp_path, arguments):
    with pytest.raises(kp.InputError, match=f"`{next(iter(arguments))}`"):
        kp.callbacks.Checkpoint(tmp_path, **arguments)
