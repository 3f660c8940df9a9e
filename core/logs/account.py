"""Telling the user what was read from a folder, and what was not."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ..findings import Notice
from ..raw.table import listed
from .files import Part

_EARLY = 0.95  # of a run's steps; a last held-out loss before this is from part-way through its schedule
_SOURCES = {"Trainer state": "trainer_state.json", "table": "tables"}


def account(
    runs: Mapping[str, Part], unread: Mapping[Path, str], folders: Sequence[Path]
) -> Iterator[Notice]:
    """`runs` are by name, and `folders` are those that were searched."""
    logs = {name: part.log for name, part in runs.items() if part.log}
    tables = [name for name, part in runs.items() if not part.log and part.medium != "study"]
    restarted = [name for name, part in runs.items() if part.attempts > 1]
    if (folders and (logs or (tables and unread))) or restarted:
        media = Counter(runs[name].medium for name in logs)
        read = [f"{count:,} run{'s' * (count > 1)} from {_SOURCES.get(x, x)}" for x, count in media.items()]
        read += [f"{len(tables):,} table{'s' * (len(tables) > 1)}: {listed(tables, 3)}"] if tables else []
        merged = f" Restarts were merged in {listed(restarted, 4)}." if restarted else ""
        yield Notice("read", f"Read {', and '.join(read)}.{merged}")
    if unread:
        by_reason = defaultdict(list)
        for path, why in unread.items():
            folder = next((folder for folder in folders if path.is_relative_to(folder)), path.parent)
            by_reason[why].append(path.relative_to(folder).as_posix())
        passed = "; ".join(f"{listed(names, 4)} ({why})" for why, names in by_reason.items())
        yield Notice("not-read", f"Not read: {passed}. To read one, name it.")
    for note in dict.fromkeys(note for log in logs.values() for note in log.notes):
        yield Notice("log-counts", note)
    results = {name: result for name, log in logs.items() if (result := log.result())}
    is_chosen = any(log.named_losses for log in logs.values())
    if results and not is_chosen and not any(result.held_out for result in results.values()):
        yield Notice("training-loss", "No log names a held-out loss, so the training loss is fitted.")
    early = [
        name
        for name, result in results.items()
        if logs[name].ending == "finished" and result.step and result.step < _EARLY * logs[name].last_step
    ]
    if early:
        yield Notice(
            "early-loss",
            f"Training went on after the last held-out loss of {listed(early, 4)}. That loss is used with "
            "the counts of its own step, and is worse than a run planned to stop there would give.",
        )
