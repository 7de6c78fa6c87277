"""Kill a job, or fill its disk, in each of its steps. Repeating the command must give the same labels.

    python benchmarks/kills.py kills    200 kills of commands, shards, workers and schedulers
    python benchmarks/kills.py disk     a full disk in each step. It needs `unshare`

The job is `segment` on a crop of real affinities, with limits lowered so that it has the steps of a large
volume. `--job predict` runs a small net first. It takes minutes, exits non-zero at a fault, and needs Linux.
"""

import argparse
import collections
import contextlib
import functools
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

from forking import Dask, Fork, command
from small_jobs import JOBS, PLACE

from volnet.jobs import runner
from volnet.jobs.executors import dask
from volnet.jobs.watching import job_facts
from volnet.volumes import parse_name
from volnet.volumes.partial import find_job

ALONE, ON_DASK = ("command", "shard", "stealing shard"), ("client", "worker", "scheduler")
VICTIMS = (*ALONE, *ON_DASK)


class Trials:
    """Runs of one job, and the check of their outputs."""

    def __init__(self, job, cluster):
        self.job, self.cluster, self.files, self.running, self.faults = job, cluster, None, [], 0
        self.seconds = collections.defaultdict(list)

    def start(self, victim, before=lambda step: None):
        """The processes of a run that has such a member."""
        run = functools.partial(command, *self.job.words)
        if victim not in ON_DASK:
            self.cluster.stop()  # which is never idle
        if victim == "shard":
            works = [self._in_turn]
        elif victim == "stealing shard":
            works = [functools.partial(run, f"--shard={shard}/2", "--steal") for shard in range(2)]
        else:
            works = [run if victim == "command" else functools.partial(run, self.cluster.mend())]
        self.running = [Fork(work, before) for work in works]
        return self.running

    def _in_turn(self):
        """As a script for version 1 would."""
        for stage in self.job.stages:
            for shard in range(2):
                command(*self.job.words, f"--shard={shard}/2", f"--stage={stage}")

    def time(self, process):
        for (step, began), (_, ended) in zip(process.steps, process.steps[1:], strict=False):
            if step != "end":
                self.seconds[step].append(ended - began)

    def state(self):
        """What `describe` says of the output, or None if there is nothing of it."""
        if job := find_job(parse_name(self.job.labels)):
            return job_facts(job)["state"]
        return "finished" if Path(self.job.labels).exists() else None

    def repeat(self, victim):
        """Finish the job by the same command, and check it."""

        def check():
            command(*self.job.words)  # after two shards, of which the last to leave may have been the victim
            self.job.check()

        processes = [] if victim == "command" else self.start(victim)
        for process in processes:
            require(process.wait() == 0, "The repeated command failed", process)
        require(not (processes and list(PLACE.glob("*.partial"))), "The repeat left it unfinished")
        process = Fork(check)
        require(process.wait() == 0, "The repeated command failed or differs", process)
        paths = [path for path in PLACE.rglob("*") if path.is_file() and path.suffix != ".h5"]
        files = {(str(path), zlib.crc32(path.read_bytes())) for path in paths}
        self.files = self.files or files
        require(
            files == self.files,
            f"Files differ, are missing or are left over: {sorted(files ^ self.files)[:5]}",
        )

    @contextlib.contextmanager
    def trial(self, title):
        """Report a fault and go on. Each trial leaves no output."""
        print(title, file=sys.stderr)
        try:
            yield
        except FaultError as fault:
            self.faults += 1
            print(f"FAULT: {title}: {fault}", flush=True)
        finally:
            for process in self.running:
                process.kill()
            for path in PLACE.iterdir():
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def steps(self):
        """Those of a run that nothing disturbs."""
        with self.trial("undisturbed"):
            (process,) = self.start("command")
            require(process.wait() == 0, "The job failed", process)
            self.time(process)
            self.repeat("command")
        return sys.exit(1) if self.faults else list(self.seconds)


class FaultError(Exception):
    pass


def require(holds, fault, process=None):
    if not holds:
        raise FaultError(f"{fault}.\n{process.said[-3000:] if process else ''}")


def kill_once(trials, victim, step, chance):
    """Give the step that the kill hit, or None if the job was through before it."""
    first, *others = trials.start(victim)
    if first.reach(step):
        time.sleep(chance.uniform(0, statistics.median(trials.seconds[step][-5:])))
    trials.cluster.processes.get(victim, first).kill()
    moment = time.monotonic()
    for process in (first, *others):
        allowed = {"worker": {0}, "scheduler": {0, 1}}.get(victim, {0, -signal.SIGKILL * (process is first)})
        require(
            process.wait() in allowed and "Traceback" not in process.said, f"Exit {process.code}", process
        )
    trials.time(first)
    state = trials.state()
    require(state != "running", "describe takes a dead job for running")
    require(first.code or state == "finished" or others, "An unfinished run exited 0", first)
    hit = first.step_at(moment)
    return None if hit == "end" or (first.code == 0 and victim not in trials.cluster.processes) else hit


def kills(trials, args):
    chance, steps, hits = random.Random(args.seed), trials.steps(), collections.Counter()
    steps = [step for step in steps if step.startswith(args.step)]
    while hits.total() < args.kills and trials.faults < 10:
        # Those on Dask come last, and are fewer, since each takes five times as long.
        on_dask = hits.total() >= args.kills * (1 - args.on_dask)
        victim = (ON_DASK if on_dask else ALONE)[hits.total() % 3]
        rarest = min(chance.sample(steps, min(len(steps), 8)), key=lambda s: sum(hits[s, v] for v in VICTIMS))
        with trials.trial(f"{hits.total()}: the {victim} in {rarest}"):
            if hit := kill_once(trials, victim, rarest, chance):
                hits[hit, victim] += 1
            trials.repeat(victim if chance.random() < 0.3 else "command")
    print(f"{'step':24}{'  '.join(VICTIMS)}  all")
    for step in dict.fromkeys([*steps, *(step for step, _ in hits)]):
        counts = [hits[step, victim] for victim in VICTIMS]
        cells = (f"{count:{len(victim)}}" for count, victim in zip(counts, VICTIMS, strict=True))
        print(f"{step:24}{'  '.join(cells)}{sum(counts):5}")
    print(f"{hits.total()} kills, and {trials.faults} faults")


def fill(wanted, spare, step):
    """Leave so many bytes of the disk once this step begins."""
    if step == wanted:
        with contextlib.suppress(FileExistsError), (PLACE / "filler").open("xb", 0) as filler:
            with contextlib.suppress(OSError):
                while True:
                    filler.write(bytes(1 << 16))
            filler.truncate(max(filler.tell() - spare, 0))


def fill_once(trials, who, step, spare):
    """Give the step that failed, or None if the job found room."""
    processes = trials.start(who, functools.partial(fill, step, spare))
    failed = [process for process in processes if process.wait()]
    for process in failed:
        last = process.said.splitlines()[-1]
        named = last.startswith("Error: ") and "No space left" in last and len(last) < 500
        require(named and "Traceback" not in process.said, f"Exit {process.code}", process)
        require(trials.state() in ("failed", "finished", None), f"describe says {trials.state()}", process)
    (PLACE / "filler").unlink(missing_ok=True)
    return failed[0].steps[-1][0] if failed else None


def disk(trials, args):
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={trials.job.megabytes}m", "disk", PLACE], check=True)
    trials.cluster.callback(subprocess.run, ["umount", "--lazy", PLACE], check=True)
    chance, failed = random.Random(args.seed), collections.Counter()
    steps = trials.steps()
    others = [chance.choice(ALONE[1:]) for _ in range(6)] + ["client"] * 3
    runs = [("command", step, 0) for step in steps]
    runs += [(who, chance.choice(steps), 4096 * chance.randrange(8)) for who in others]
    for who, step, spare in runs:
        with trials.trial(f"the {who} in {step}, with {spare} bytes"):
            failed[fill_once(trials, who, step, spare)] += 1
            trials.repeat("command")
    print("\n".join(f"{step:24}{failed[step]:3}" for step in steps))
    print(f"{len(runs)} full disks, {failed.total() - failed[None]} failed runs, {trials.faults} faults")


def main():
    parts = {part.__name__: part for part in (kills, disk)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--job", choices=JOBS, default="segment")
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--on-dask", type=float, default=0.1, help="the share of the kills")
    parser.add_argument("--step", default="", help="aim the kills at the steps whose names begin so")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--unshared", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.part == "disk" and not args.unshared:  # a small disk that no other process sees
        os.execvp(
            "unshare", ["unshare", "--map-root-user", "--mount", sys.executable, *sys.argv, "--unshared"]
        )
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no scheduler is left behind
    runner.SECONDS_BETWEEN_RECORDS = 0.01  # so that a short step can be left half recorded
    dask.SECONDS_TO_CONNECT = 10
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), Dask() as cluster:
        PLACE.mkdir()
        parts[args.part](trials := Trials(JOBS[args.job](), cluster), args)
    sys.exit(bool(trials.faults))


if __name__ == "__main__":
    main()
