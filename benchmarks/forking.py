"""Commands, Dask's workers and its scheduler as forks of a warm process, so that hundreds cost little."""

import asyncio
import contextlib
import gc
import json
import logging
import os
import signal
import sys
import time
import traceback
from pathlib import Path

import ml_dtypes  # noqa: F401 (most of the time of importing TensorStore)
from dask import config
from distributed import Scheduler, Worker
from volnet.cli.main import volnet

from volnet.files.keys import ensure_key
from volnet.jobs import runner
from volnet.jobs.executors import dask, no_http  # noqa: F401
from volnet.jobs.job import Job


class Fork:
    """A process that calls `work`. It says when it begins each step of a job, and first calls `before`."""

    def __init__(self, work, before=lambda step: None):
        assert "tensorstore" not in sys.modules, "TensorStore does not survive a fork"
        (reading, writing), self.steps, self.code = os.pipe(), [], None
        self.log = Path(f"said-{time.monotonic_ns()}").resolve()
        said = os.open(self.log, os.O_WRONLY | os.O_CREAT)
        sys.stdout.flush()
        gc.freeze()  # or the child's collections would copy every page
        self.pid = os.fork()
        if not self.pid:
            os.dup2(said, 1)
            os.dup2(said, 2)
            os._exit(_announcing(work, before, writing))
        os.close(said)
        os.close(writing)
        self._lines = os.fdopen(reading)

    def reach(self, wanted):
        """Wait until it begins this step. False says that it has ended instead."""
        for step, at in map(str.split, self._lines):
            self.steps.append((step, float(at)))
            if step == wanted:
                return True
        return False

    def wait(self):
        if self.code is None:
            self.reach(None)
            self.code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
            self._lines.close()
            self.said = self.log.read_text()
            self.log.unlink()
        return self.code

    def kill(self):
        if self.code is None:
            os.kill(self.pid, signal.SIGKILL)
        self.wait()

    def step_at(self, moment):
        return next((step for step, at in reversed(self.steps) if at <= moment), "plan")


def _announcing(work, before, pipe):
    def begin(step):
        os.write(pipe, f"{step} {time.monotonic()}\n".encode())
        before(step)

    def run_share(job, stage, run=runner.run_share):
        if stage.count:
            begin(stage.name)
        run(job, stage)

    def commit(job, stages, run=Job.commit):
        begin("commit")
        run(job, stages)
        begin("end")

    runner.run_share, Job.commit = run_share, commit
    try:
        begin("plan")
        work()
    except SystemExit as stop:
        return stop.code
    except BaseException:
        traceback.print_exc()
        return 70
    finally:
        sys.stdout.flush()
    return 0


def command(*words):
    """Run it in this process, which ends only if it fails."""
    try:
        volnet(list(words), prog_name="volnet")
    except SystemExit as stop:
        if stop.code:
            raise


class Dask(contextlib.ExitStack):
    """A scheduler and two workers on loopback, any of which can be killed and started again."""

    def __init__(self):
        super().__init__()
        self.processes = {}
        os.environ["VOLNET_KEY"] = str(key := ensure_key(Path("key.pem").resolve()))
        self.place = {"host": "127.0.0.1", "protocol": "tls", "security": dask._security(key)}
        self.callback(self.stop)

    def stop(self):
        for process in self.processes.values():
            process.kill()

    def _start(self, name, kind, *address, **options):
        async def serve():
            logging.getLogger("distributed").setLevel(logging.CRITICAL)
            config.set({"distributed.worker.profile.enabled": False, "distributed.admin.tick.interval": "1s"})
            async with kind(*address, dashboard=False, **self.place, **options) as server:
                Path(f"{name}.address").write_text(json.dumps(server.address))
                await server.finished()

        Path(f"{name}.address").unlink(missing_ok=True)
        self.processes[name] = Fork(lambda: asyncio.run(serve()))
        while True:
            with contextlib.suppress(FileNotFoundError, ValueError):
                return json.loads(Path(f"{name}.address").read_text())
            time.sleep(0.05)

    def _is_gone(self, name):
        return name not in self.processes or self.processes[name].code is not None

    def mend(self):
        """Start whichever are missing, and give the option that names the cluster."""
        if self._is_gone("scheduler"):
            self.stop()
            self.address = self._start("scheduler", Scheduler, port=0)
        for name in filter(self._is_gone, ("worker", "other")):
            self._start(name, Worker, self.address, nthreads=2, memory_limit=0, local_directory="workers")
        return f"--scheduler={self.address}"
