"""A command's click options, made from its options class."""

import logging
import platform
from collections.abc import Callable
from typing import Any

import click
from click.shell_completion import CompletionItem

from volnet import __version__
from volnet.errors import InputError
from volnet.machine import cache_folder, format_bytes, usable_cores, usable_memory
from volnet.options import Option, Options, Parser, text

from .console import log, show_notices

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class Parsed(click.ParamType):
    """A value read by one of the library's parsers."""

    def __init__(self, name: str, parse: Parser) -> None:
        self.name, self.parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self.parse(value)
        except InputError as error:
            self.fail(str(error), param, ctx)

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        return [CompletionItem(incomplete, type="file")] if self.parse is text else []


TEXT = Parsed("text", text)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")


def declared(kind: type[Options]) -> Decorator:
    """The options of `kind`, and those of every command."""
    options = [
        *(_from_declaration(name, each) for name, each in kind.declared().items()),
        _verbosity_flag("-q", "--quiet", help="Show only warnings, errors and results."),
        _verbosity_flag(
            "-v", "--verbose", help="Also show the machine, details of the work and each task's time."
        ),
    ]

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _from_declaration(name: str, option: Option) -> Decorator:
    flag, help = option.flag_for(name), option.help
    if option.choices:
        kind: Any = click.Choice(option.choices, case_sensitive=False)
    elif option.parse is None:
        flag += f"/--no-{flag[2:]}" * (option.default is None)
        return click.option(flag, name, is_flag=True, default=option.default, help=help)
    elif option.parse is text or option.repeated:
        kind = TEXT
    else:
        kind = Parsed((option.metavar or "value").lower(), option.parse)
    shown = f"  [default: {option.default}]" if option.default else ""
    return click.option(
        flag, name, type=kind, metavar=option.metavar, multiple=option.repeated, help=help + shown
    )


def _verbosity_flag(*names: str, help: str) -> Decorator:
    return click.option(*names, is_flag=True, expose_value=False, callback=_set_verbosity, help=help)


def _set_verbosity(ctx: click.Context, param: click.Parameter, given: bool) -> None:
    if given:
        ctx.meta["verbosity"] = logging.WARNING if param.name == "quiet" else logging.DEBUG
    show_notices(ctx.meta.get("verbosity", logging.INFO))
    if given and param.name == "verbose" and not ctx.resilient_parsing:
        log.debug("volnet %s, Python %s, %s.", __version__, platform.python_version(), platform.platform())
        memory = format_bytes(usable_memory())
        log.debug("Usable: %d cores and %s. The cache is %s.", usable_cores(), memory, cache_folder())
