"""What commands show: notices and progress on stderr, results on stdout."""

import contextlib
import json
import logging
import math
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import click
from tqdm import tqdm

from volnet.progress import Progress, Update, silent

SECONDS_BETWEEN_LINES = 15
_BAR = "{desc}: {percentage:3.0f}%|{bar}| {unit}"  # `unit` carries all the figures, so that logs get the same

log = logging.getLogger("volnet")


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def show_notices(level: int) -> None:
    """Send the library's log to stderr, from `level` up."""
    log.handlers = [_Notices()]
    log.setLevel(level)


def _has_room_for_a_bar() -> bool:
    """Batch systems and containers make terminals of no size, on which tqdm would show nothing at all."""
    return sys.stderr.isatty() and min(os.get_terminal_size(sys.stderr.fileno())) > 1


class _Meter:
    """One task's progress: a bar on a terminal, and a line now and then in a log file."""

    def __init__(self, first: Update) -> None:
        self.first = self.last = first = _capped(first)
        self.started = self.updated = self.printed = time.monotonic()
        self.bar = None
        if _has_room_for_a_bar():
            self.bar = tqdm(
                desc=first.task,
                total=first.total,
                initial=first.done,
                unit=self._figures(),
                bar_format=_BAR,
                miniters=0,
                dynamic_ncols=True,
            )

    def _figures(self) -> str:
        """Such as `40/300 steps, 4.9 steps/s, 00:53 left, loss 0.31`."""
        last, seconds = self.last, self.updated - self.started
        parts = [f"{last.done:.0f}/{last.total:.0f} {last.unit}"]
        # What an earlier run did, or this one before its first update, took an unknown time.
        if seconds > 0 and (rate := (last.done - self.first.done) / seconds) > 0:
            if last.unit != "s":
                parts.append(_format_rate(rate, last.unit))
            finished = last.done == last.total
            clock = tqdm.format_interval(seconds if finished else (last.total - last.done) / rate)
            parts.append(f"took {clock}" if finished else f"{clock} left")
        return ", ".join(filter(None, [*parts, last.note]))

    def _print_line(self) -> None:
        self.printed = self.updated
        share = math.floor(100 * self.last.done / self.last.total)
        click.echo(f"{self.last.task}: {share}%, {self._figures()}", err=True)

    def show(self, update: Update) -> None:
        self.last, self.updated = _capped(update), time.monotonic()
        if self.bar is not None:
            self.bar.total, self.bar.unit = update.total, self._figures()
            self.bar.update(self.last.done - self.bar.n)
        elif self.updated - self.printed >= SECONDS_BETWEEN_LINES:
            self._print_line()

    def close(self) -> None:
        """A task that has shown in a log also shows how it ended. With --verbose, every task does."""
        if self.bar is not None:
            self.bar.close()
        elif self.printed < self.updated and (self.printed > self.started or log.isEnabledFor(logging.DEBUG)):
            self._print_line()


def _capped(update: Update) -> Update:
    return replace(update, done=min(update.done, update.total))


def _format_rate(per_second: float, unit: str) -> str:
    """In the shortest unit of time in which at least one is done."""
    period, seconds = ("s", 1) if per_second >= 1 else ("min", 60) if per_second >= 1 / 60 else ("h", 3600)
    rate = per_second * seconds
    return f"{rate:.{1 if rate < 100 else 0}f} {unit}/{period}"


@contextlib.contextmanager
def progress_bar() -> Iterator[Progress]:
    """A callback for a job's `progress` argument."""
    meter: _Meter | None = None

    def show(update: Update) -> None:
        nonlocal meter
        if update.total <= 0:
            return
        if meter is not None and meter.first.task == update.task:
            meter.show(update)
            return
        if meter:
            meter.close()
        meter = _Meter(update)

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
