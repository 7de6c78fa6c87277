"""Where and how a net runs. Reading these settings does not import PyTorch."""

import re
from dataclasses import dataclass

from volnet.errors import InputError, did_you_mean

ENGINES = ("auto", "direct", "fft", "winograd")
PRECISIONS = ("float32", "bf16")


@dataclass(frozen=True)
class Runtime:
    """The engine, device, precision and thread count. `threads=None` means every usable core."""

    engine: str = "auto"
    device: str = "auto"
    precision: str = "float32"
    threads: int | None = None

    def __post_init__(self) -> None:
        if self.engine not in ENGINES:
            raise InputError(f'"{self.engine}" is not an engine. {did_you_mean(self.engine, ENGINES)}')
        if self.precision not in PRECISIONS:
            raise InputError(f'"{self.precision}" is not a precision. Choose float32 or bf16.')
        if not re.fullmatch(r"auto|cpu|meta|cuda(:[0-9]+)?", self.device):
            raise InputError(f'"{self.device}" is not a device. Choose auto, cpu, cuda or cuda:N.')
        if self.threads is not None and self.threads < 1:
            raise InputError(f"threads is {self.threads}. Give 1 or more.")
