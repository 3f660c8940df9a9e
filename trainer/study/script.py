"""Which script a folder's cells are of. Another one, or an edited one, is never pooled with them unasked."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from ...core.errors import InputError, option
from ...core.raw.table import listed
from ..cache import digest
from .folder import Folder, KnownScript
from .ownership import read_stored
from .settings import Study
from .source import SETTINGS_SUFFIXES, source_files, versions


def is_elsewhere(directory: str | None, study: Study) -> bool:
    """Whether a study that ran in `directory` is of another script. One that is gone from there has moved."""
    if not (directory and study.directory and study.script and study.script.words) or study.same_script:
        return False
    return Path(directory).is_dir() and Path(directory).resolve() != Path(study.directory).resolve()


class Script:
    """The command's source, beside what the folder knows of it."""

    def __init__(self, study: Study, folder: Path | None) -> None:
        assert study.script and study.directory
        self.study, self.command = study, study.script
        self.directory, self.key = Path(study.directory).resolve(), digest(study.script.words)
        # Those that have run this command in the folder, each from a directory of its own.
        self.all = Folder(folder).load_scripts(self.key) if folder else []
        stored = read_stored(folder) if folder and not self.all else None
        if stored and stored.settings.get("command") == study.command:
            self.all = [KnownScript(directory=stored.settings.get("directory", ""))]
        here = [x for x in self.all if x.directory == str(self.directory)]
        moved = [x for x in self.all if not is_elsewhere(x.directory, study)]
        if not (here or moved):
            mark = digest(str(self.directory)) if self.all else ""
            self.all.append(KnownScript(directory=str(self.directory), mark=mark))
        self.place = self.all.index((here or moved or self.all[-1:])[0])
        self.begun = False

    @property
    def known(self) -> KnownScript:
        return self.all[self.place]

    @cached_property
    def versions(self) -> dict[str, str]:
        return versions(self.command, self.directory) if self.command.words else {}

    def about(self) -> dict[str, str]:
        """For the record of each cell."""
        if not self.command.words:
            return {}
        return {"directory": str(self.directory), "script": self.known.fingerprints[-1]} | self.versions

    def begin(self, folder: Folder, models: Collection[str | None]) -> None:
        """Once the folder is open. `models` are the fingerprints of this script's cells."""
        known, files = self.known, source_files(self.command, self.directory)
        known = replace(known, directory=str(self.directory))
        if not known.fingerprints:
            known = replace(known, files=files, fingerprints=[digest(files)])
        elif changed := self._changed(files):
            has_cells = folder.has_trained(models)
            if has_cells and not self.study.same_script:
                raise InputError(self._refusal(changed, f"since its cells in {folder.path} ran"))
            files = {name: x for name, x in files.items() if name in known.files or not _is_settings(name)}
            pooled = known.fingerprints if has_cells else []
            known = replace(known, files=files, fingerprints=[*pooled, digest(files)], rhythm=None)
        self.begun = True
        self.remember(folder, known)

    def remember(self, folder: Folder, known: KnownScript) -> None:
        self.all[self.place] = known
        folder.save_scripts(self.key, self.all)

    def edited(self, folder: Folder) -> str | None:
        """Why no further cell may start. A JSON file that changes as cells run is one that they write."""
        changed = self._changed(source_files(self.command, self.directory))
        if written := [name for name in changed if name.endswith(".json")]:
            files = {name: x for name, x in self.known.files.items() if name not in written}
            self.remember(folder, replace(self.known, files=files))
        changed = [name for name in changed if name not in written]
        return self._refusal(changed, "while the study ran") if changed else None

    def _changed(self, files: dict[str, str]) -> list[str]:
        """A settings file that was not there at first is one that the script has written."""
        before = self.known.files
        names = [name for name in before | files if name in before or not _is_settings(name)]
        return [name for name in names if before.get(name) != files.get(name)]

    def _refusal(self, changed: list[str], when: str) -> str:
        return (
            f"The script has changed {when}: {listed(changed, 4)}. Finished cells are kept. If it trains as "
            f"it did, go on with {option('same_script', True)}. If not, give {option('out')} a new folder."
        )


def _is_settings(name: str) -> bool:
    return name.lower().endswith(SETTINGS_SUFFIXES)
