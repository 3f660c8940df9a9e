"""What a user's command is made of: the source files that it names, and the versions that it runs on."""

import ast
import hashlib
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

from .command import Command

_SHELL = (".sh", ".bash", ".sbatch", ".slurm")
_SHELL_WORD = re.compile(r"""[^\s;&|()<>'"]+""")
_CODE = (".py", *_SHELL, ".jl", ".r", ".lua", ".js", ".pl", ".gin", ".jsonnet")
SETTINGS_SUFFIXES = (".yaml", ".yml", ".toml", ".json", ".cfg", ".ini", ".conf")
# An option after which a file is one that the script writes.
_WRITES = re.compile(
    r"(?i)-*(?:\w+[-_.])*(?:o|out\w*|log\w*|save\w*|results?|metrics?|summary|report|dump)\b.*"
)
_MOST_FILES, _MOST_BYTES = 500, 2**24
_LIBRARIES = (
    "torch",
    "jax",
    "transformers",
    "accelerate",
    "lightning",
    "torchtitan",
    "deepspeed",
    "megatron-core",
)


def source_files(command: Command, directory: Path) -> dict[str, str]:
    """The SHA-256 of each file that the command names, and of those nearby that they import or run."""
    files: dict[str, str] = {}
    waiting = list(dict.fromkeys(_named_files(command, directory)))
    roots = [directory]
    for path in waiting:
        name = path.relative_to(directory).as_posix() if path.is_relative_to(directory) else str(path)
        if name in files or len(files) == _MOST_FILES:
            continue
        with suppress(OSError):
            if path.stat().st_size <= _MOST_BYTES:
                text = path.read_bytes()
                files[name] = hashlib.sha256(text).hexdigest()[:16]
                if path.suffix == ".py":
                    roots += [] if path.parent in roots else [path.parent]
                    waiting += _imported(text, path, roots)
                elif path.suffix in _SHELL or text.startswith(b"#!"):
                    lines = re.sub(r"(?m)^\s*#.*", "", text.decode(errors="replace"))
                    waiting += _files_among(_SHELL_WORD.findall(lines), [directory, path.parent])
    return files


def _named_files(command: Command, directory: Path) -> Iterator[Path]:
    program = directory / command.words[0] if command.words and "/" in command.words[0] else None
    if (
        program
        and program.is_file()
        and not program.name.startswith("python")
        and not _site_packages(program)
    ):
        yield program
    for size in command.ladder or [None]:
        line = " ".join(command.words)
        for field, value in [("size", size.name), *size.fields] if size else ():
            line = line.replace(f"{{{field}}}", str(value))
        yield from _files_among([*command.words, *_SHELL_WORD.findall(line)], [directory])


def _files_among(words: Sequence[str], folders: list[Path]) -> Iterator[Path]:
    """The code and settings that the words of a command or of a shell script name."""
    for before, word in pairwise(["", *words]):
        flag, _, name = word.rpartition("=")
        name = re.sub(r"^\$\{?\w+\}?/", "", name)  # as in $HERE/train.py
        with suppress(OSError, ValueError):
            if before == "cd":
                folders = [folders[0] / name, *folders]
            elif before == "-m":
                yield from _modules(name, folders)
            is_written = _WRITES.fullmatch(flag or (before if before.startswith("-") else ""))
            if name.lower().endswith(_CODE) or (name.lower().endswith(SETTINGS_SUFFIXES) and not is_written):
                yield from [folder / name for folder in folders if (folder / name).is_file()][:1]


def _imported(text: bytes, path: Path, roots: list[Path]) -> Iterator[Path]:
    for level, name in _imports(text):
        yield from _modules(name, list(path.parents[level - 1 : level]) if level else roots)


@lru_cache(maxsize=_MOST_FILES)
def _imports(text: bytes) -> list[tuple[int, str]]:
    """What may be a module, each with the dots before it."""
    found = []
    with suppress(SyntaxError, ValueError, RecursionError):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                found += [(0, alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                found += [
                    (node.level, f"{node.module or ''}.{alias.name}".strip(".")) for alias in node.names
                ]
    return found


def _modules(name: str, roots: Iterable[Path]) -> Iterator[Path]:
    """The files of a dotted name and of the packages above it."""
    for folder in roots:
        for part in name.split("."):
            folder = folder / part
            files = (
                (folder.with_name(f"{part}.py"), folder / "__init__.py", folder / "__main__.py")
                if part
                else ()
            )
            yield from (file for file in files if file.is_file())


def versions(command: Command, directory: Path) -> dict[str, str]:
    """Of the directory's git commit, and of the Python that the command names. The command is not run."""
    from importlib.metadata import distributions

    found: dict[str, str] = {}
    with suppress(OSError, subprocess.SubprocessError):
        asking = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
        commit = subprocess.run(
            asking, cwd=directory, capture_output=True, text=True, timeout=10
        ).stdout.strip()
        found |= {"commit": commit} if commit else {}
    for word in command.words:
        if re.fullmatch(r"python[\d.]*|torchrun|accelerate|deepspeed", Path(word).name):
            program = directory / word if "/" in word else Path(shutil.which(word) or word)
            for packages in _site_packages(program)[:1]:
                found["python"] = packages.parent.name.removeprefix("python")
                installed = (x for name in _LIBRARIES for x in distributions(name=name, path=[str(packages)]))
                found |= {library.name.lower(): library.version for library in installed}
            break
    return found


def _site_packages(program: Path) -> list[Path]:
    """Of the environment that a program is installed in."""
    return (
        sorted(program.parent.parent.glob("lib/python3*/site-packages"))
        if program.parent.name == "bin"
        else []
    )
