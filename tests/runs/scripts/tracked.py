"""Trains against a real MLflow server and W&B offline, and writes down what they then hold.

It runs in its working folder, with no network but loopback where the system allows that.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil

from kerasperf.distribute.launch.isolation import isolate

if sys.argv[1] != "own_fit":  # a job's ranks share the network of the script that starts them
    isolate()
    with socket.create_server(("127.0.0.1", 0)) as free:
        os.environ["TRACKING_PORT"] = str(free.getsockname()[1])
PORT = os.environ["TRACKING_PORT"]
for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
    del os.environ[name]
os.environ.update(
    DO_NOT_TRACK="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    MLFLOW_TRACKING_URI=f"http://127.0.0.1:{PORT}",
    MLFLOW_EXPERIMENT_NAME="tests",
    MLFLOW_HTTP_REQUEST_MAX_RETRIES="0",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_SILENT="true",
    WANDB_X_DISABLE_STATS="true",
    WANDB_X_DISABLE_META="true",
    HOME=os.getcwd(),
)


@contextlib.contextmanager
def server():
    """MLflow's own application, in one process and with its store in plain files."""
    command = [sys.executable, "-m", "mlflow", "server", f"--port={PORT}", "--workers=1"]
    command += ["--host=127.0.0.1", "--backend-store-uri=./store"]
    options = {"MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    process = subprocess.Popen(command, env=os.environ | options, stdout=sys.stderr)
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                member.terminate()
        process.wait()


def wait_for(process):
    import requests

    while process.poll() is None:
        with contextlib.suppress(requests.ConnectionError):
            return requests.get(f"http://127.0.0.1:{PORT}/health", timeout=200)
        time.sleep(0.2)
    sys.exit("The server has ended.")


def train(*flags, at=None, then=None):
    """Returns the exit code. It calls `then` after step `at`."""
    from kerasperf.cli.main import main
    from kerasperf.runs.progress import Progress

    def after_step(self, batch, logs):
        show(self, batch, logs)
        if self._done == at:
            then()

    show = Progress.on_train_batch_end
    with mock.patch.multiple(Progress, on_train_batch_end=after_step, async_safe=False):
        try:
            return main(["train", *flags])
        except SystemExit as exit:
            return exit.code
        except Killed:
            return "killed"


class Killed(BaseException):
    """Ends a run with no checkpoint of its last steps."""


def kill():
    raise Killed


def in_mlflow():
    import mlflow

    client = mlflow.MlflowClient()
    experiment = client.get_experiment_by_name("tests").experiment_id
    return {
        run.info.run_name: {
            "id": run.info.run_id,
            "status": run.info.status,
            "params": run.data.params,
            "tags": run.data.tags,
            "metrics": {
                key: sorted(
                    (m.step, m.value) for m in client.get_metric_history(run.info.run_id, key)
                )
                for key in run.data.metrics
            },
        }
        for run in client.search_runs([experiment])
    }, len(client.search_runs([experiment]))


def in_wandb():
    """For each time that a run was opened: its id, its rows, and its summary."""
    from wandb.proto.wandb_internal_pb2 import Record

    def values(items):
        return {
            item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items
        }

    found = []
    for path in sorted(Path("wandb").glob("offline-run-*/*.wandb"), key=os.path.getmtime):
        records = [Record.FromString(data) for data in records_in(path.read_bytes())]
        rows = [values(r.history.item) for r in records if r.HasField("history")]
        summary = {k: v for r in records for k, v in values(r.summary.update).items()}
        (id,) = {r.run.run_id for r in records if r.HasField("run")}
        found.append({"id": id, "rows": rows, "summary": summary})
    return found


def records_in(log):
    """A LevelDB log after a header of 7 bytes: blocks of 32 KiB, which a record may span."""
    place, record = 7, b""
    while place + 7 <= len(log):
        if (left := -place % 32768) and left < 7:
            place += left
            continue
        length, kind = int.from_bytes(log[place + 4 : place + 6], "little"), log[place + 6]
        record, place = record + log[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):  # a whole record, or its last part
            yield record
            record = b""


def own_fit():
    """A user's script with the tools' own callbacks. In a job, each rank runs this."""
    import kerasperf as kp

    kp.init(precision="float32")
    import mlflow
    import toy
    import wandb
    from wandb.integration.keras import WandbMetricsLogger

    model = toy.dense_model()
    kp.compile(model, "sgd", "mse")
    with wandb.init():
        own = [mlflow.keras.MlflowCallback(), WandbMetricsLogger()]
        callbacks = [kp.callbacks.Throughput(warmup_steps=1, verbose=False), *own]
        toy.fit(model, *toy.data(48), batch_size=4, epochs=2, callbacks=callbacks)
    if mlflow.active_run():
        mlflow.flush_async_logging()
        mlflow.set_tag("mlflow.runName", f"rank {kp.rank()}")
        mlflow.end_run()


def commands(process):
    import small_runs

    from kerasperf.runs.tracking import mlflow_run, tracker

    flags = small_runs.write_data("classification", Path("data"), 12)
    flags += ["--precision=float32", "--optimizer=SGD", "--noprogressive_resizing"]
    flags += ["--checkpoint_every=2", "--epochs=2", "--results_dir=run", "--track=mlflow"]
    wait_for(process)
    found = {"killed": train(*flags, at=5, then=kill), "after the kill": in_mlflow()[0]}

    # The server is away for the first attempt to send.
    log, tracker._SEND_SECONDS, attempts = mlflow_run.Run.log, 0.05, []

    def unreliable(self, points):
        attempts.append(points)
        if len(attempts) == 1:
            raise ConnectionError("The server is away")
        log(self, points)

    with mock.patch.object(mlflow_run.Run, "log", unreliable):
        found["resumed"] = train(*flags, "--epochs=3", at=8, then=lambda: time.sleep(0.5))
    found["mlflow"], found["runs"] = in_mlflow()
    found["summary"] = json.loads(Path("run/summary.json").read_text())

    flags += ["--epochs=5", "--track=wandb"]
    found["stopped"] = train(*flags, at=11, then=lambda: signal.raise_signal(signal.SIGTERM))
    found["finished"] = train(*flags)
    found["wandb"] = in_wandb()
    own_fit()
    found["own callbacks"] = {"mlflow": in_mlflow()[0], "wandb": in_wandb()}
    return found


def main():
    if sys.argv[1] == "own_fit":
        return own_fit()
    import jobs
    import small_runs

    with server() as process, small_runs.reduced_models():
        if sys.argv[1] == "commands":
            found = commands(process)
        else:
            wait_for(process)
            job = jobs.job_command(__file__, 2, "tensorflow", ["own_fit"], isolate=False)
            code = subprocess.run(job, stdout=sys.stderr).returncode
            found = {"code": code, "mlflow": in_mlflow()[0], "wandb": in_wandb()}
    Path("found.json").write_text(json.dumps(found))


main()
