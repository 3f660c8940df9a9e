"""Finding the runs in files and folders, as tables: which files are one run's, and which are left unread."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError, option
from ..findings import Notice
from ..raw.files import PATTERN_EXAMPLE, Opened, SourceTable, is_events, load_file, open_file, suffix_of
from ..raw.headers import Hints, is_run_name, read_header, step_column, words
from ..raw.table import MAX_ROWS, RawTable, listed
from .files import (
    DEPTH,
    RECORD,
    Listing,
    as_summary,
    count_run_folders,
    list_folder,
    log_notices,
    mentions_loss,
    read_file,
)
from .lines import read_pattern
from .log import Log, Part, RunConfig, most_exact_first
from .restarts import agree, combine, joined, merge_restarts
from .rows import (
    as_rows,
    chart_series,
    find_chart,
    is_download,
    is_regular,
    setting_columns,
    tidy,
    with_epochs_as_steps,
)
from .trainers import latest_state, read_config_file, read_events, read_opening_settings, with_true_counts

_MOST_FILES_OF_A_RUN = 8
_CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".json")
_BESIDE_TABLES = "beside tables that hold more runs"
_BESIDE_LOGS = "printed output, where the runs have other logs"
_SOURCES = {"Trainer state": "trainer_state.json", "table": "tables"}


class FoundTables(NamedTuple):
    tables: list[SourceTable]
    names: list[str]  # of the files and folders that they came from
    notices: list[Notice]  # of what was read, and what was not


def find_tables(sources: Sequence[Path | Opened], hints: Hints) -> FoundTables:
    """Every table in these sources, and every run's log as a table."""
    search = _Search(hints)
    named = [pair for source in sources for pair in search.named_parts(source)]
    named = list(_with_charts_as_logs(named, hints))
    names = [name for name, _ in named]
    parts = [search.thinned(part) for _, part in named]
    parts = [replace(x, content=with_epochs_as_steps(with_true_counts(x.log))) if x.log else x for x in parts]
    labelled = list(zip(_distinct_names(names, parts), parts, strict=True))
    tables = [_as_table(label, part, hints, alone=len(parts) == 1) for label, part in labelled]
    runs = {part.run_name(label): part for label, part in labelled}
    folders = [source for source in sources if isinstance(source, Path) and source.is_dir()]
    logs = {name: part.log for name, part in runs.items() if part.log}
    notices = [*_what_was_read(runs, search.unread, folders), *log_notices(logs)]
    if search.thinned_to:
        kept = f"Each was thinned evenly to {search.thinned_to:,} points or fewer, keeping its end."
        notices.append(Notice("thinned", f"The runs' logs are too long to hold together. {kept}"))
    return FoundTables(tables, names, notices)


class _Search:
    """Reads files and folders, and keeps account of what it passes over."""

    def __init__(self, hints: Hints) -> None:
        if hints.pattern and not any(layout.step for _, layout in read_pattern(hints.pattern)):
            raise InputError(f"{option('log_pattern')} needs {{step}}, to place each loss in its run.")
        self.hints = hints
        self.unread: dict[Path, str] = {}  # each with the reason
        self.thinned_to: int | None = None  # the points that a log may keep, once together they have too many
        self._seen: set[Path] = set()
        self._logs = self._points = 0

    def named_parts(self, source: Path | Opened) -> list[tuple[str, Part]]:
        """What a source holds, each named by its path from the source."""
        if isinstance(source, Path):
            root, parts = source, self._read(source)
        else:
            root, parts = source.path or Path(source.name), self._opened(source)
        return [(_name_within(root, part, alone=len(parts) == 1), part) for part in parts]

    def _read(self, path: Path) -> list[Part]:
        """A file; or a folder's study, runs or tables."""
        if not path.is_dir():
            return self._events(path.parent, [path]) if is_events(path.name) else self._file(path)
        self._seen.clear()
        # With no runs, the tables, if any, get the message about a missing loss.
        parts = self._search(path, 0) or [x for file in list_folder(path).tables for x in self._file(file)]
        if not parts:
            raise InputError(
                f"{path} has no runs.csv, no other table and no training log. Name a table, a study "
                "folder or a folder of runs. If they printed their losses in a way of their own, show it "
                f"as in {PATTERN_EXAMPLE}."
            )
        return parts

    def _search(self, folder: Path, depth: int) -> list[Part]:
        if depth > DEPTH or folder.resolve() in self._seen:  # a link such as `latest`
            return []
        self._seen.add(folder.resolve())
        listing = list_folder(folder)
        if "runs.csv" in listing.names:
            raw, sha256 = load_file(folder / "runs.csv", self.hints.named)
            return [Part(content=raw, medium="study", path=folder, sha256=sha256)]
        if "study.json" in listing.names:
            raise InputError(
                f"The study in {folder} stopped before it wrote runs.csv. Start it again with the same "
                "settings and folder: it goes on from where it stopped, and keeps whatever it has trained."
            )
        state = latest_state(folder, listing.names)
        if state:
            parts = self._trainer(state, folder)
        elif depth and "fit.json" in listing.names:
            return []
        else:
            parts = self._runs(listing, depth)
        if parts:
            return self._with_printed(self._with_settings(parts, listing), listing)
        return self._with_settings(self._with_printed([], listing), listing)

    def _trainer(self, state: Path, folder: Path) -> list[Part]:
        """A Trainer's run. Where it saved no config.json, its first events hold the model's config."""
        parts = [replace(part, path=folder) for part in self._file(state)]
        log = parts[0].log if parts else None
        if log and "vocab_size" not in log.settings:
            events = min(folder.glob("runs/*/*.tfevents.*"), default=None)
            if events:
                return [replace(parts[0], content=log.with_settings(read_opening_settings(events)))]
        return parts

    def _runs(self, listing: Listing, depth: int) -> list[Part]:
        """Those in a folder's own tables, or those in its folders if there are more of them."""
        own = merge_restarts(self._tables(listing, depth))
        runs = sum(map(self._count_runs, own))
        if own and not _may_be_one_run(own) and runs >= count_run_folders(listing, depth):
            self._pass_over([*listing.events[:1], *listing.folders], _BESIDE_TABLES)
            return own
        events = self._events(listing.folder, listing.events, beside_others=bool(own))
        found = {folder: self._search(folder, depth + 1) for folder in listing.folders}
        inner = merge_restarts([part for parts in found.values() for part in parts])
        one = self._one_run([*own, *events, *inner])
        if one:
            return one
        if own or events or not all(map(_is_printed, inner)):
            self._pass_over([part.path for part in inner if _is_printed(part)], _BESIDE_LOGS)
            inner = [part for part in inner if not _is_printed(part)]
        is_a_runs_summary = depth > 0 and runs == 1 and not own[0].log
        if own and (is_a_runs_summary or runs >= len(set(map(_folder_of, inner)))):
            self._pass_over([part.path for part in [*events, *inner]], _BESIDE_TABLES)
            return own
        self._pass_over([part.path for part in own], "fewer runs than the folders beside it")
        if len(inner) > 1:
            self._pass_over([folder for folder, parts in found.items() if not parts], "no log")
        return [*events, *inner]

    def _tables(self, listing: Listing, depth: int) -> list[Part]:
        """Those that hold a loss. In the folder that was named, charts and other tables come along."""
        read = {path: self._file(path) for path in listing.tables if mentions_loss(path, self.hints)}
        logged = [part for parts in read.values() for part in parts if _has_loss(part, self.hints)]
        logs = [part for part in logged if part.log]
        summaries = [part for part in logged if not part.log and _is_summary_of_runs(part)]
        if len(logs) > 1 and summaries and len(logs) + len(summaries) == len(logged):
            if sum(map(self._count_runs, summaries)) >= len(logs):
                self._pass_over([part.path for part in logs], _BESIDE_TABLES)
                return summaries
            self._pass_over([part.path for part in summaries], "fewer runs than the logs")
            return logs
        if depth or listing.events or all(part.log for part in logged) or _may_be_one_run(logged):
            return logged
        return [part for path in listing.tables for part in read.get(path) or self._file(path)]

    def _with_printed(self, parts: list[Part], listing: Listing) -> list[Part]:
        """What was printed is the runs' log where they have no other. Otherwise it fills in one run's."""
        log = parts[0].log if len(parts) == 1 else None
        if log and log.held_out and log.counts_at(None).keys() & {"params", "flops"}:
            return parts
        files = [path for path in listing.printed if mentions_loss(path, self.hints)]
        if len(parts) > 1 and (len(parts) >= len(files) or not all(map(_is_printed, parts))):
            self._pass_over(files, _BESIDE_LOGS)
            return parts
        found = {path: self._printed(path) for path in files}
        printed = merge_restarts([part for own in found.values() for part in own])
        if not parts:
            self._pass_over([path for path in files if not found[path]], "no line with a step and a loss")
        one = self._one_run([*parts, *printed])
        if one:
            return one
        if len(printed) <= len(parts) or not all(map(_is_printed, parts)):
            self._pass_over([part.path for part in printed if part.log], _BESIDE_LOGS)
            return parts
        self._pass_over([part.path for part in parts], "fewer runs than the files above it")
        return printed

    def _printed(self, path: Path) -> list[Part]:
        try:
            parts = [part for part in self._file(path) if _has_loss(part, self.hints)]
        except InputError:
            parts = []
        return [replace(part, medium="printed lines") for part in parts]

    def _with_settings(self, parts: list[Part], listing: Listing) -> list[Part]:
        """A folder's settings are those of its one run. Among several, lm-20M.yaml is of lm-20M.csv."""
        if len(parts) == 1:
            return [self._with_config_files(parts[0], listing.settings)]
        read = {part.path for part in parts}
        namesakes = defaultdict(list)
        for name in listing.names:
            if name.lower().endswith(_CONFIG_SUFFIXES) and listing.folder / name not in read:
                namesakes[listing.folder / _stem(name)].append(listing.folder / name)
        stems = (
            part.path.with_name(_stem(part.path.name)) if part.path and part.path.name else Path()
            for part in parts
        )
        return [
            self._with_config_files(part, namesakes.get(stem, []))
            for part, stem in zip(parts, stems, strict=True)
        ]

    def _with_config_files(self, part: Part, files: Sequence[Path]) -> Part:
        if not files or (isinstance(part.content, RawTable) and len(part.content) != 1):
            return part
        settings: RunConfig = {}
        for path in files:
            try:
                settings |= read_config_file(path)
            except InputError:
                self.unread[path] = "damaged settings"
        settings.pop("run", None)
        if part.log:
            return replace(part, content=part.log.with_settings(settings))
        return replace(part, settings=settings | part.settings)

    def _one_run(self, parts: Sequence[Part]) -> list[Part]:
        """These parts as one, if they can all be what a single run wrote; otherwise nothing."""
        if len(parts) == 1:
            return list(parts)
        logged = most_exact_first(part for part in parts if part.log)
        logs = [part.log for part in logged if part.log]
        if not logs or not _may_be_one_run(parts) or not all(agree(logs[0], other) for other in logs[1:]):
            return []
        summaries = filter(None, (as_summary(part, self.hints) for part in parts))
        attempts = max(part.attempts for part in parts)
        return [joined([*logged, *parts], combine([*logs, *summaries]), attempts)]

    def _events(self, folder: Path, files: Sequence[Path], beside_others: bool = False) -> list[Part]:
        if not files:
            return []
        try:
            log, sha256 = read_events(folder, files, self.hints)
        except InputError as error:
            if not beside_others:
                raise
            self.unread[files[0]] = str(error).rstrip(".")
            return []
        part = Part(content=log, medium="TensorBoard events", path=folder, sha256=sha256)
        return [self._within_limit(part)] if log.series or log.summary else []

    def _file(self, path: Path) -> list[Part]:
        return self._opened(open_file(path, self.hints.named))

    def _opened(self, opened: Opened) -> list[Part]:
        return [self._within_limit(part) for part in read_file(opened, self.hints)]

    def _within_limit(self, part: Part) -> Part:
        """Once the logs so far have too many points to hold, each further one is thinned as it is read."""
        if part.log:
            self._logs += 1
            self._points += part.log.points
        if self._points > MAX_ROWS:
            self.thinned_to = max(2, MAX_ROWS // (4 * self._logs))
        return self.thinned(part)

    def thinned(self, part: Part) -> Part:
        if part.log and self.thinned_to and part.log.points > self.thinned_to:
            return replace(part, content=part.log.thinned(self.thinned_to))
        return part

    def _count_runs(self, part: Part) -> int:
        """Runs of different size or length, so that a search over learning rates counts as one."""
        raw = part.content
        if isinstance(raw, Log):
            return 1
        named = set(self.hints.named) - set(self.hints.losses)
        roles = ("params", "tokens", "flops")
        counts = [x for x in raw.names if read_header(x).role in roles or x.casefold() in named]
        if not counts:
            return len(raw) if any(" - " in name for name in raw.names) else 1
        return len(set(zip(*(raw.codes(name)[:10_000] for name in counts), strict=True)))

    def _pass_over(self, paths: Iterable[Path | None], why: str) -> None:
        self.unread |= {path: why for path in paths if path}


def _may_be_one_run(parts: Sequence[Part]) -> bool:
    """Some are logs and the rest single rows, and no two logs of one kind have the same loss to give."""
    rows = [len(part.content) for part in parts if isinstance(part.content, RawTable)]
    if len(parts) > _MOST_FILES_OF_A_RUN or max(rows, default=1) > 1 or len(rows) > 2:
        return False
    kinds = [
        (part.medium, suffix_of(part.path.name) if part.medium == "table" else "", bool(part.log.held_out))
        for part in parts
        if part.log and part.path
    ]
    return len(set(kinds)) == len(kinds) and not any(part.label for part in parts)


def _has_loss(part: Part, hints: Hints) -> bool:
    if isinstance(part.content, Log):
        return part.content.has_loss
    names = part.content.names
    return is_download(part.content) or any(
        read_header(x).role == "loss" or x.casefold() in hints.losses for x in names
    )


def _is_summary_of_runs(part: Part) -> bool:
    raw = part.content
    return isinstance(raw, RawTable) and len(raw) > 1 and not step_column(raw.names)


def _is_printed(part: Part) -> bool:
    return part.medium == "printed lines"


def _folder_of(part: Part) -> Path | None:
    return part.path.parent if part.path and part.is_file else part.path


def _stem(name: str) -> str:
    return re.sub(r"(?i)(?:[-_.](?:config|args|hparams))?\.[a-z]+(?:\.gz)?$", "", name) or name


def _name_within(root: Path, part: Part, alone: bool) -> str:
    """A part's path from the source that it was found in."""
    path = part.path or root
    if path == root or root not in path.parents:
        return path.name if part.is_file or path.is_file() else path.resolve().name
    if alone and not part.is_file:
        return root.resolve().name
    return path.relative_to(root).as_posix()


def _with_charts_as_logs(named: Sequence[tuple[str, Part]], hints: Hints) -> Iterator[tuple[str, Part]]:
    """Each run of exported charts as a part, though its metrics may lie in several files."""
    runs: dict[tuple[str, str], tuple[str, Part, Log]] = {}
    for name, part in named:
        raw, file = part.content, part.path.name if part.path else ""
        chart = find_chart(raw, file, hints.named) if isinstance(raw, RawTable) else None
        if not isinstance(raw, RawTable) or not chart:
            yield name, part
            continue
        for run, columns in chart.columns.items():
            empty = Log(step_name=chart.axis, settings={"run": run}, named_losses=hints.losses)
            first, _, log = runs.setdefault((run, chart.axis), (name, part, empty))
            twice = log.series.keys() & columns.keys()
            if twice:
                raise InputError(
                    f"{first} and {name} both give {min(twice)!r} for a run named {run!r}. "
                    "Keep one, or rename one of the runs."
                )
            series = {metric: chart_series(raw, chart.axis, column) for metric, column in columns.items()}
            log.series.update({metric: x for metric, x in series.items() if len(x.steps)})
    for (run, _), (name, part, log) in runs.items():
        yield name, replace(part, content=tidy(log), medium="charts", label=run)


def _distinct_names(names: list[str], parts: list[Part]) -> list[str]:
    """Each part's name or, where names repeat, its path from the folder that holds them all."""
    paths = [part.path.absolute() for part in parts if part.path]
    if len(paths) < len(parts) or len(set(names)) >= len(set(paths)):
        return names
    common = os.path.commonpath(paths)
    return [path.relative_to(common).as_posix() for path in paths]


def _as_table(name: str, part: Part, hints: Hints, alone: bool) -> SourceTable:
    if isinstance(part.content, RawTable):
        raw = part.content
        constants = setting_columns(part.settings, raw.names, hints)
        if len(raw) == 1 and not alone and not any(map(is_run_name, raw.names)):
            constants["run"] = part.run_name(name)
    else:
        log = part.content
        raw, constants = as_rows(log, hints)
        run: float | str = part.run_name(name)
        if part.label.startswith(RECORD):
            keys = [key for key in constants if is_run_name(key) or words(key) in ("model", "model name")]
            run = constants[keys[0]] if keys else part.label
        # One table alone is a log only if its steps say so. It may be of separate runs of one model.
        if not (part.medium == "table" and alone and log.losses) or part.label or is_regular(log):
            constants = {"run": run} | constants
    table = SourceTable(name=name, raw=raw, path=part.path, sha256=part.sha256, constants=constants)
    if part.is_file:
        return table
    return replace(table, kind="study folder" if part.medium == "study" else "run folder")


def _what_was_read(
    runs: Mapping[str, Part], unread: Mapping[Path, str], folders: Sequence[Path]
) -> Iterator[Notice]:
    """`runs` are by name, and `folders` are those that were searched."""
    media = Counter(_SOURCES.get(part.medium, part.medium) for part in runs.values() if part.log)
    tables = [name for name, part in runs.items() if not part.log and part.medium != "study"]
    restarted = [name for name, part in runs.items() if part.attempts > 1]
    if (folders and (media or (tables and unread))) or restarted:
        read = [f"{_counted(count, 'run')} from {medium}" for medium, count in media.items()]
        if tables:
            read.append(f"{_counted(len(tables), 'table')}: {listed(tables, 3)}")
        merged = f" Restarts were merged in {listed(restarted, 4)}." if restarted else ""
        yield Notice("read", f"Read {', and '.join(read)}.{merged}")
    if unread:
        by_reason = defaultdict(list)
        for path, why in unread.items():
            folder = next((folder for folder in folders if path.is_relative_to(folder)), path.parent)
            by_reason[why].append(path.relative_to(folder).as_posix())
        passed = "; ".join(f"{listed(names, 4)} ({why})" for why, names in by_reason.items())
        yield Notice("not-read", f"Not read: {passed}. To read one, name it.")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}s" if count > 1 else f"{count} {noun}"
