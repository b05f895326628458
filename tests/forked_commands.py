"""Runs commands on the reduced models as real jobs, forked from one import of TensorFlow.

Each rank runs in a folder of its own, as on hosts that share no files. A fault is a signal that
one rank sends itself: after a step, during the "write" of a third checkpoint, or in "evaluation".
With signal 0 the rank goes on, but copies what a kill would have left of its results to `left`.
"""

import contextlib
import dataclasses
import gc
import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jobs
import small_runs


@dataclasses.dataclass
class Done:
    codes: list[int]
    output: str  # rank 0's
    run: Path  # its results folder


@contextlib.contextmanager
def serving(cache):
    """Yields `train(folder, flags, workers=1, at=None, signal=SIGKILL, rank=0)`."""
    environment = {"XDG_CACHE_HOME": str(cache)}
    server = jobs.start([sys.executable, __file__], environment, stdin=subprocess.PIPE, stderr=None)

    def train(folder, flags, workers=1, at=None, signal=signal.SIGKILL, rank=0, engine="auto"):
        request = [str(folder), ["train", *flags], workers, engine, [at, signal, rank]]
        print(json.dumps(request), file=server.stdin, flush=True)
        codes = json.loads(server.stdout.readline())
        return Done(codes, (folder / "0/log").read_text(), folder / "0/run")

    try:
        yield train
    finally:
        jobs.kill(server)
        server.communicate()


def arrange(at, number):
    from kerasperf.callbacks.checkpoint import files
    from kerasperf.runs import progress
    from kerasperf.runtime import background
    from kerasperf.tasks import classification

    def strike(*_):
        if number:
            os.kill(os.getpid(), number)
        else:
            shutil.copytree("run", "left")

    def after_step(self, batch, logs):
        show(self, batch, logs)
        if self._done == at:
            background.finish()  # so that it is known which checkpoint is the last
            strike()

    def write(file, array, **options):
        write_array(file, array, **options)
        if len(list(Path("run/checkpoints").glob("step-*"))) == 2:
            strike()

    show, write_array = (
        progress.Progress.on_train_batch_end,
        files.np.lib.format.write_array,
    )
    progress.Progress.on_train_batch_end = after_step
    progress.Progress.async_safe = progress.Progress.only_watches = False  # to hit one step
    if at == "write":
        files.np.lib.format.write_array = write
    if at == "evaluation":
        classification.Classification.evaluate = strike


def own_fit():
    """A user's script with a plain `compile`. It gets a SIGTERM at step 5, except in `whole`."""
    import keras
    import toy

    import kerasperf as kp

    def stop(batch, logs):
        if (
            kp.rank() == kp.size() - 1
            and folder == "run"
            and int(model.optimizer.variables[0]) == 5
        ):
            os.kill(os.getpid(), signal.SIGTERM)

    kp.init(precision="float32")
    for folder in ["run"] if Path("../0/run").exists() else ["whole", "run"]:
        keras.utils.set_random_seed(0)
        model = toy.dense_model(keras.layers.Dropout(0.5))
        model.compile(kp.DistributedOptimizer("adam", accumulation_steps=2), "mse")
        callbacks = [
            kp.callbacks.Checkpoint(f"{folder}/checkpoints"),
            keras.callbacks.LambdaCallback(on_train_batch_end=stop),
        ]
        toy.fit(model, *kp.shard(toy.data(24)), batch_size=3, epochs=3, callbacks=callbacks)


def be_rank(folder, arguments, variables, fault):
    from kerasperf.cli.main import main

    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(variables)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
    signal.alarm(600)
    if fault:
        arrange(*fault)
    if "--own_fit" in arguments:
        sys.exit(own_fit())
    with small_runs.reduced_models():
        sys.exit(main(arguments))


def run(folder, arguments, workers, engine, fault):
    from kerasperf.distribute.cluster import variables
    from kerasperf.distribute.launch import supervisor

    with contextlib.ExitStack() as stack:
        ports = ",".join(
            str(stack.enter_context(supervisor.reserve_port())) for _ in range(workers)
        )
        running = {}
        for rank in range(workers):
            if (pid := os.fork()) == 0:
                own = {variables.RANK: str(rank), variables.PORTS: ports, variables.ENGINE: engine}
                be_rank(
                    Path(folder, str(rank)),
                    arguments,
                    own,
                    fault[0] and fault[2] == rank and fault[:2],
                )
            running[pid] = rank
        codes = [0] * workers
        while running:
            pid, status = os.wait()
            codes[running.pop(pid)] = code = os.waitstatus_to_exitcode(status)
            for other in running if code < 0 else ():  # as a launcher does
                os.kill(other, signal.SIGKILL)
    return codes


def serve():
    from kerasperf.distribute.launch.isolation import isolate

    isolate()
    os.environ.update(TF_CPP_MIN_LOG_LEVEL="1", TF_ENABLE_ONEDNN_OPTS="1")
    for module in (
        "cli.main",
        "runs.training",
        "runs.stored",
        "distribute.engines.tensorflow_engine",
    ):
        importlib.import_module(f"kerasperf.{module}")
    gc.freeze()  # or each rank would copy all of that memory as it exits
    for line in sys.stdin:
        print(json.dumps(run(*json.loads(line))), flush=True)


if __name__ == "__main__":
    serve()
