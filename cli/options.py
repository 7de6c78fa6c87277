"""Options that several commands share, so that each means the same everywhere."""

import logging
import platform
from collections.abc import Callable
from typing import Any

import click

from volnet import __version__
from volnet.errors import InputError
from volnet.geometry import parse_triple
from volnet.machine import cache_folder, format_bytes, parse_bytes, usable_cores, usable_memory
from volnet.options import Option, Options, text

from .console import log, show_notices

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class Parsed(click.ParamType):
    """A value read by one of the library's parsers."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name, self.parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self.parse(value) if isinstance(value, str) else value
        except InputError as error:
            self.fail(str(error), param, ctx)


def together(*decorators: Decorator) -> Decorator:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def _set_verbosity(ctx: click.Context, param: click.Parameter, given: bool) -> None:
    if given:
        ctx.meta["verbosity"] = logging.WARNING if param.name == "quiet" else logging.DEBUG
    show_notices(ctx.meta.get("verbosity", logging.INFO))
    if given and param.name == "verbose" and not ctx.resilient_parsing:
        log.debug("volnet %s, Python %s, %s.", __version__, platform.python_version(), platform.platform())
        memory = format_bytes(usable_memory())
        log.debug("Usable: %d cores and %s. The cache is %s.", usable_cores(), memory, cache_folder())


def _verbosity_flag(*names: str, help: str) -> Decorator:
    return click.option(*names, is_flag=True, expose_value=False, callback=_set_verbosity, help=help)


TRIPLE = Parsed("z,y,x", parse_triple)

verbosity = together(
    _verbosity_flag("-q", "--quiet", help="Show only warnings, errors and results."),
    _verbosity_flag(
        "-v", "--verbose", help="Also show the machine, details of the work and each task's time."
    ),
)


def declared(kind: type[Options]) -> Decorator:
    """The click options of a command, from its options class."""
    return together(*(_from_declaration(name, each) for name, each in kind.declared().items()), verbosity)


def _from_declaration(name: str, declared: Option) -> Decorator:
    flag, help = declared.flag_for(name), declared.help
    if declared.choices:
        kind: Any = click.Choice(declared.choices, case_sensitive=False)
    elif declared.parse is None:
        flag += f"/--no-{flag[2:]}" * (declared.default is None)
        return click.option(flag, name, is_flag=True, default=declared.default, help=help)
    elif declared.parse is text or declared.repeated:
        kind = click.STRING
    else:
        kind = Parsed((declared.metavar or "value").lower(), declared.parse)
    shown = f"  [default: {declared.default}]" if declared.default else ""
    return click.option(
        flag, name, type=kind, metavar=declared.metavar, multiple=declared.repeated, help=help + shown
    )


as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")
threads = click.option(
    "--threads",
    type=click.IntRange(min=1),
    metavar="N",
    help="Threads for each process.  [default: its share of the usable cores]",
)
memory = click.option(
    "--memory",
    type=Parsed("size", parse_bytes),
    help="Memory to plan for in each process, such as 8G.  [default: on a CPU, blocks take up to 4G]",
)
overwrite = click.option(
    "--overwrite", is_flag=True, help="Compute anew, and replace the output, finished or not."
)
engine = click.option(
    "--engine",
    type=click.Choice(["auto", "direct", "fft", "winograd"], case_sensitive=False),
    default="auto",
    show_default=True,
    help="How to convolve. auto times the engines for each layer; direct is plain PyTorch.",
)
device = click.option(
    "--device", default="auto", show_default=True, metavar="auto|cpu|cuda[:N]", help="Where the net runs."
)
precision = click.option(
    "--precision",
    type=click.Choice(["float32", "bf16"], case_sensitive=False),
    default="float32",
    show_default=True,
    help="What the net computes in. bf16 is faster on devices that have it, and good to about 1e-2.",
)
runtime = together(engine, device, precision, threads)
