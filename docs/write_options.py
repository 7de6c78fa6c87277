"""Write options.md from the commands' declarations. Run it with `make options`."""

import re
from collections import defaultdict
from pathlib import Path

import click
from volnet.cli.main import COMMANDS
from volnet.cli.main import volnet as group

PAGE = Path(__file__).with_name("options.md")
HEAD = """\
# Options

<!-- `make options` writes this page. Change an option's declaration instead. -->

Each option stands under all the commands that share it, with its default in brackets.
"""


def entry(option: click.Option, context: click.Context) -> str:
    usage, text = option.get_help_record(context)
    text = re.sub(r"\s+\[default: ", " [", text).replace("<", r"\<").replace("*", r"\*")
    return f"- `{usage}`: {' '.join(text.split())}\n"


def page() -> str:
    commands_of = defaultdict(list)
    for name in COMMANDS:
        command = group.get_command(None, name)
        for option in command.params:
            if isinstance(option, click.Option):
                commands_of[entry(option, click.Context(command))].append(name)

    sections = defaultdict(str)
    for line, names in sorted(commands_of.items(), key=lambda each: len(each[1])):
        sections[tuple(names)] += line
    return HEAD + "".join(
        f"\n## {'Every command' if len(names) == len(COMMANDS) else ', '.join(names)}\n\n{lines}"
        for names, lines in sections.items()
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
