"""What commands show: notices and progress on stderr, results on stdout."""

import contextlib
import json
import logging
import sys
import time
from collections.abc import Iterator
from typing import Any

import click
from tqdm import tqdm

from volnet.progress import Progress, Update, silent

SECONDS_BETWEEN_LINES = 15
_BAR = "{desc}: {percentage:3.0f}%|{bar}| {n:.0f}/{total:.0f} {unit} [{elapsed}, {remaining} left{postfix}]"
_LINE = _BAR.replace("|{bar}|", ",")

log = logging.getLogger("volnet")


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def show_notices(level: int) -> None:
    """Send the library's log to stderr, from `level` up."""
    log.handlers = [_Notices()]
    log.setLevel(level)


class _Meter:
    """One task's progress: a bar on a terminal, and a line now and then in a log file."""

    def __init__(self, first: Update) -> None:
        self.first = first
        self.started = self.printed = time.monotonic()
        self.bar = None
        if sys.stderr.isatty():
            self.bar = tqdm(
                desc=first.task, total=first.total, initial=first.done, unit=first.unit, bar_format=_BAR
            )

    def show(self, update: Update) -> None:
        now, done = time.monotonic(), min(update.done, update.total)
        if self.bar is not None:
            self.bar.total = update.total
            self.bar.set_postfix_str(update.note, refresh=False)
            self.bar.update(done - self.bar.n)
        elif now - self.printed >= SECONDS_BETWEEN_LINES:
            self.printed = now
            line = tqdm.format_meter(
                done,
                update.total,
                now - self.started,
                prefix=update.task,
                unit=update.unit,
                bar_format=_LINE,
                postfix=update.note,
                initial=self.first.done,
            )
            click.echo(line, err=True)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


@contextlib.contextmanager
def progress_bar() -> Iterator[Progress]:
    """A callback for a job's `progress` argument."""
    meter: _Meter | None = None

    def show(update: Update) -> None:
        nonlocal meter
        if update.total <= 0:
            return
        if meter is None or meter.first.task != update.task:
            if meter:
                meter.close()
            meter = _Meter(update)
        meter.show(update)

    try:
        yield show if log.isEnabledFor(logging.INFO) else silent
    finally:
        if meter:
            meter.close()


def print_json(result: dict[str, Any]) -> None:
    click.echo(json.dumps(result, indent=2, allow_nan=False))


def print_table(rows: list[list[str]]) -> None:
    """Print rows with their columns lined up."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
