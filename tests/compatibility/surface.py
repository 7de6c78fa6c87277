"""The public functions and flags, as text. Run it to write `surface.txt` again.

Each line is one thing that a script can rely on, so that a compatible change only adds lines.
"""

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
        # A function that serves as a default is private, and so is its name.
        shown = "" if default is parameter.empty else " = ..." if callable(default) else f" = {default!r}"
        kind = (
            f"argument {place}" if parameter.kind < parameter.VAR_POSITIONAL else parameter.kind.description
        )
        lines.append(f"volnet.{name} {parameter.name}{shown} ({kind})")
    return lines


def option_lines(option):
    value = "" if option.is_flag else " VALUE"
    lines = [flag + value for flag in option.opts + option.secondary_opts]
    facts = [f"takes {choice}" for choice in getattr(option.type, "choices", ())]
    if isinstance(option.default, str | int | float) and option.default is not False:
        facts.append(f"defaults to {option.default}")
    facts += ["can be repeated"] * option.multiple + ["is required"] * option.required
    return lines + [f"{option.opts[-1]} {fact}" for fact in facts]


def command_lines(words, command):
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    lines = [" ".join(each.human_readable_name for each in arguments)] if arguments else []
    lines += [line for each in command.params if each not in arguments for line in option_lines(each)]
    return [f"{words} {line}" for line in lines]


def surface():
    lines = [line for name in volnet.__all__ for line in name_lines(name)] + command_lines("volnet", group)
    for name in COMMANDS:
        lines += command_lines(f"volnet {name}", group.get_command(None, name))
    return lines


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n", encoding="utf-8")
