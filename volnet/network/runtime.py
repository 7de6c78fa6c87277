"""Where and how a net runs. Reading these settings does not import PyTorch."""

import re
from dataclasses import dataclass

from volnet.errors import InputError
from volnet.options import THREADS, Options, option

ENGINES = ("auto", "direct", "fft", "winograd")


def _parse_device(device: object) -> str:
    if not re.fullmatch(r"auto|cpu|meta|cuda(:[0-9]+)?", str(device)):
        raise InputError(f'"{device}" is not a device. Choose auto, cpu, cuda or cuda:N.')
    return str(device)


@dataclass(frozen=True)
class Runtime(Options):
    engine: str = option(
        "auto",
        "How to convolve. auto times the engines for each layer; direct is plain PyTorch.",
        choices=ENGINES,
    )
    device: str = option("auto", "Where the net runs.", _parse_device, "auto|cpu|cuda[:N]")
    precision: str = option(
        "float32",
        "What the net computes in. bf16 is faster on devices that have it, and good to about 1e-2.",
        choices=("float32", "bf16"),
        shapes=True,
    )
    threads: int | None = THREADS.field()
