"""The progress bar of every long job."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from nybble.core.text import printable_line

log = logging.getLogger(__name__)
_SECONDS_BETWEEN_LINES = 30


@contextmanager
def progress_bar(
    title: str, total: float, *, visible: bool = True, logged: bool = True
) -> Iterator[Callable[[float], None]]:
    """Gives a function that takes the work just done. Without a terminal, the log gets a line now and then instead."""
    if not (visible or logged):  # Making a bar takes longer than scheduling a short request.
        yield lambda work: None
        return
    console, latest_line = Console(stderr=True), time.monotonic()
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    is_drawn = visible and console.is_terminal
    if logged:
        log.info("%s", title)
    # By default rich estimates the time left from the last 30 seconds, and one layer can take longer than that.
    with Progress(
        *columns, console=console, transient=True, disable=not is_drawn, speed_estimate_period=math.inf
    ) as bar:
        bar.add_task(printable_line(title), total=total)
        [task] = bar.tasks

        def advance(work: float) -> None:
            nonlocal latest_line
            if work:
                bar.advance(task.id, work)
            if logged and not is_drawn and time.monotonic() - latest_line >= _SECONDS_BETWEEN_LINES:
                left = timedelta(seconds=task.time_remaining or 0)
                log.info("%s: %.0f%%, %s left", title, task.percentage, left)
                latest_line = time.monotonic()

        bar.advance(task.id, 0)  # The estimate counts from the first sample.
        yield advance
