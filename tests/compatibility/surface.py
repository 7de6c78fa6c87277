"""The public functions and flags, as text. Run it to write `surface.txt` again."""

import inspect
from pathlib import Path

import click
from volnet.cli.main import COMMANDS
from volnet.cli.main import volnet as group

import volnet

PINNED = Path(__file__).with_name("surface.txt")


def name_lines(name):
    value = getattr(volnet, name)
    if isinstance(value, type):
        return [f"volnet.{name}({', '.join(base.__name__ for base in value.__bases__)})"]
    lines = [f"volnet.{name}()"]
    for place, parameter in enumerate(inspect.signature(value).parameters.values(), 1):
        default = parameter.default
        shown = "" if default is parameter.empty else f" = {getattr(default, '__name__', repr(default))}"
        kind = (
            f"argument {place}" if parameter.kind < parameter.VAR_POSITIONAL else parameter.kind.description
        )
        lines.append(f"volnet.{name} {parameter.name}{shown} ({kind})")
    return lines


def parameter_line(parameter):
    if isinstance(parameter, click.Argument):
        return f"{parameter.human_readable_name}{' (any number)' * (parameter.nargs < 0)}"
    words = ["/".join(parameter.opts + parameter.secondary_opts)]
    if not parameter.is_flag:
        words.append("|".join(getattr(parameter.type, "choices", [parameter.type.name])))
    if isinstance(parameter.default, str | int | float) and parameter.default is not False:
        words.append(f"= {parameter.default}")
    return " ".join(words + ["(repeatable)"] * parameter.multiple + ["(required)"] * parameter.required)


def surface():
    lines = [line for name in volnet.__all__ for line in name_lines(name)]
    lines += [f"volnet {parameter_line(parameter)}" for parameter in group.params]
    for name in COMMANDS:
        lines += [f"volnet {name} {parameter_line(each)}" for each in group.get_command(None, name).params]
    return lines


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n", encoding="utf-8")
