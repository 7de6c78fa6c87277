"""The three exchanges on two hosts: their bytes on the wire, and the validation loss that they reach.

    python benchmarks/exchange.py [--steps 400] [--seed 0] [--exchange compress]... [--set KEY=VALUE]...

Each trains the shipped `unet` on FIB-25 under torchrun, on two workers with one thread and one patch a step.
The hosts are network namespaces, so this needs Linux, iproute2 and root, besides ../shared/data. The bytes
are all that both interfaces sent during the whole job: meeting, steps and checkpoints, with every header.
"""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from hosts import NoNamespaces, separate_hosts  # noqa: E402

FIB = ROOT.parent / "shared/data/fib25.h5"
EXCHANGES = ["allreduce", "compress", "average"]
PROGRAMS = Path(sys.executable).parent


def run(exchange, options, folder):
    """The result of `volnet train --json`, and the bytes sent."""
    changes = ["train.batch=1", f"train.validate_every={options.steps}", f"train.exchange={exchange}"]
    train = [
        PROGRAMS / "volnet",
        "train",
        "unet",
        "--raw",
        f"{FIB}:/train/raw",
        "--labels",
        f"{FIB}:/train/labels",
    ]
    train += ["--steps", options.steps, "--seed", options.seed, "--threads", 1, "--device", "cpu"]
    train += ["--out", folder, "--json", "--quiet", *(f"--set={change}" for change in changes + options.set)]
    with separate_hosts(2) as hosts:
        torchrun = [PROGRAMS / "torchrun", "--no-python", "--nnodes=2", f"--master-addr={hosts[0].address}"]
        workers = [
            subprocess.Popen(host.command(*torchrun, f"--node-rank={rank}", *train), stdout=subprocess.PIPE)
            for rank, host in enumerate(hosts)
        ]
        try:
            outputs = [worker.communicate()[0] for worker in workers]
        finally:
            for worker in workers:
                worker.terminate()
        if any(worker.returncode for worker in workers):
            sys.exit(f"Training with {exchange} failed.")
        return json.loads(outputs[0]), sum(host.bytes_sent() for host in hosts)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--exchange", action="append", choices=EXCHANGES, help="Ratios are to the first.")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()

    print(f"{'':10}{'MB sent':>9}{'fewer':>8}{'validation loss':>17}{'':8}{'VOI':>7}{'s a step':>10}")
    first = None
    for exchange in options.exchange or EXCHANGES:
        with tempfile.TemporaryDirectory() as folder:
            result, sent = run(exchange, options, Path(folder, "run"))
        loss, voi = result["validation"]["loss"], result["validation"]["outputs"]["output"]["voi"]
        first = first or (sent, loss)
        print(
            f"{exchange:10}{sent / 1e6:9.1f}{first[0] / sent:7.1f}x{loss:17.4f}{loss / first[1] - 1:+8.1%}"
            f"{voi:7.2f}{60 * result['minutes'] / options.steps:10.3f}",
            flush=True,
        )


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the hosts are removed
    try:
        main()
    except NoNamespaces as error:
        sys.exit(f"This benchmark {error}")
