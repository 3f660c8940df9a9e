"""`read_log`: the log of a folder that is known to hold one run, however often it was started."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..errors import InputError
from .files import RESULT_FILE, Part, as_summary, most_exact_first, read_file, read_result
from .huggingface import CHECKPOINT, STATE_FILE, latest_state, with_true_counts
from .listing import DEPTH, Listing, list_folder, mentions_loss
from .log import Hints, Log
from .restarts import combine, merge, without_attempt
from .settings import Settings, read_settings
from .tensorboard import read_events


def read_log(
    folder: Path, pattern: str | None = None, context: int | None = None, with_result_file: bool = True
) -> Log:
    """All that the run wrote there, printed lines included. `pattern` is the user's own for those, and
    `context` the length of a sequence, if that is known.

    A damaged file raises InputError if it is result.json, or if no other has a loss.
    """
    hints = Hints(pattern=pattern)
    stated = (
        read_result(folder / RESULT_FILE) if with_result_file and (folder / RESULT_FILE).is_file() else {}
    )
    parts: list[Part] = []
    settings: Settings = {}
    damaged: list[InputError] = []
    for listing in _listings(folder, 0):
        parts += _parts(listing, hints, damaged, skip=folder / RESULT_FILE)
        for path in listing.settings:
            with suppress(InputError):
                settings |= read_settings(path)

    # The attempts that went to one kind of file are merged, in the order that they were written.
    attempts: dict[tuple[str, ...], list[Part]] = defaultdict(list)
    for part in most_exact_first(sorted(parts, key=_last_written)):
        name = without_attempt(part.path.name) if part.path and part.is_file else ""
        attempts[part.medium, name].append(part)
    logs, summaries = [], []
    for same in attempts.values():
        if same[-1].log:
            logs.append(merge([part.log for part in same if part.log]).with_settings(settings))
        elif (summary := as_summary(same[-1], hints)) and (summary.has_loss or summary.counts_at(None)):
            summaries.append(summary)
    log = combine([*logs, *summaries] or [Log()]).with_settings(settings)
    if stated:
        log = log.with_summary(stated)
    if damaged and not log.has_loss:
        raise damaged[0]
    return with_true_counts(log, context)


def _listings(folder: Path, depth: int) -> Iterator[Listing]:
    yield (listing := list_folder(folder))
    for inner in listing.folders if depth < DEPTH else ():
        if not inner.is_symlink() and not (
            CHECKPOINT.fullmatch(inner.name) and (inner / STATE_FILE).exists()
        ):
            yield from _listings(inner, depth + 1)


def _parts(listing: Listing, hints: Hints, damaged: list[InputError], skip: Path) -> list[Part]:
    parts = []
    state = latest_state(listing.folder, listing.names)
    tables = [path for path in listing.tables if path != skip and path.name != STATE_FILE]
    for path in [*([state] if state else []), *(path for path in tables if mentions_loss(path, hints))]:
        try:
            parts += read_file(path, hints, one_run=True)
        except InputError as error:
            damaged.append(error)
    for path in listing.printed:
        with suppress(InputError):  # most such files are no log
            if path.stat().st_size < 2**20 or mentions_loss(path, hints):  # a short one may give the size
                parts += read_file(path, hints, one_run=True)
    if listing.events:
        try:
            log, _ = read_events(listing.folder, listing.events, hints)
            parts.append(Part(content=log, medium="TensorBoard events", path=listing.events[-1]))
        except InputError as error:
            damaged.append(error)
    return parts


def _last_written(part: Part) -> int:
    """To the second, so that files which were copied together keep the order of their names."""
    return int(part.path.stat().st_mtime) if part.path else 0
