"""TensorBoard's event files."""

import hashlib
import json
import re
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from ..errors import InputError
from .huggingface import as_the_trainer_means
from .log import Hints, Log, Series
from .restarts import last_attempt, merge
from .rows import tidy
from .settings import Settings, as_setting, flatten

_SPLIT = "train|training|val|valid|validation|eval|test"
_HPARAMS = r"\d{9,}\.\d+"  # PyTorch's add_hparams writes to a folder named after the time
_SETTINGS_AS_TEXT = ("args/text_summary", "model_config/text_summary", "config/text_summary")
_OPENING_RECORDS = 8
_FLOAT_TYPES = (1, 2)  # TensorFlow's numbers for float and double


def is_events(name: str) -> bool:
    return ".tfevents." in name and not name.endswith(".profile-empty")


def is_part_of_run(name: str, beside_events: bool) -> bool:
    """Whether a folder's events belong to the run above it, as those of Keras and of add_scalars do."""
    return bool(re.fullmatch(rf".*_(?:{_SPLIT})|{_HPARAMS}|{_SPLIT}" if beside_events else _SPLIT, name))


def read_events(folder: Path, files: Sequence[Path], hints: Hints) -> tuple[Log, str]:
    """The scalars and hyperparameters of the run in `folder`, and a digest of them."""
    attempts: list[Log] = []
    final: dict[str, Series] = {}
    settings: Settings = {}
    digest = hashlib.sha256()
    for path in sorted(files, key=lambda path: path.name):  # their names begin with the time
        inner = "" if path.parent == folder else path.parent.name
        is_final, series = re.fullmatch(_HPARAMS, inner), {}
        for tag, points in _scalars(path, settings).items():
            name = tag if is_final or not inner else inner if "_" in inner else f"{inner}/{tag}"
            series[name] = last_attempt(points)
            digest.update(name.encode() + points.steps.tobytes() + points.values.tobytes())
        if is_final:
            final |= series
        else:
            attempts.append(Log(series=series, named_losses=hints.losses))
    log = merge(attempts or [Log(named_losses=hints.losses)])
    summary = {} if log.losses else {name: float(series.values[-1]) for name, series in final.items()}
    return tidy(as_the_trainer_means(replace(log, summary=summary, settings=settings))), digest.hexdigest()


def read_opening_settings(path: Path) -> Settings:
    """Those at the start of a file. Nothing if it cannot be read."""
    settings: Settings = {}
    with suppress(InputError):
        _scalars(path, settings, _OPENING_RECORDS)
    return settings


def _scalars(path: Path, settings: Settings, most: int | None = None) -> dict[str, Series]:
    """A file's series, as they were logged. Its hyperparameters are added to `settings`."""
    try:
        from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
        from google_crc32c import value as checksum
        from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]
    except ImportError:
        raise InputError(
            f"Reading TensorBoard's {path} needs an extra: pip install 'isoflop[tensorboard]'."
        ) from None
    points: dict[str, list[float]] = defaultdict(list)
    try:
        for record, stored in islice(_records(path), most):
            crc = checksum(record)
            if ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF != stored:  # TFRecord's mask
                raise DecodeError("a record fails its checksum")
            event = Event.FromString(record)
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    points[value.tag] += event.step, value.simple_value
                elif value.metadata.plugin_data.plugin_name == "hparams":
                    settings |= _hyperparameters(value.metadata.plugin_data.content)
                elif value.tag in _SETTINGS_AS_TEXT:
                    with suppress(ValueError, IndexError, RecursionError):
                        settings |= flatten(json.loads(value.tensor.string_val[0]))
                elif value.tensor.dtype in _FLOAT_TYPES and not value.tensor.tensor_shape.dim:
                    from tensorboard.util.tensor_util import make_ndarray  # type: ignore[import-untyped]

                    points[value.tag] += event.step, float(make_ndarray(value.tensor))
    except (OSError, DecodeError) as error:
        raise InputError(f"Cannot read {path}: {error}. Copy it again, or move it away.") from None
    return {tag: Series(*np.array(pairs, float).reshape(-1, 2).T) for tag, pairs in points.items()}


def _records(path: Path) -> Iterator[tuple[bytes, int]]:
    """Each record and its checksum, up to one that is still being written.

    TensorBoard's own loop is slower, and takes a damaged record for the end of the file.
    """
    left = path.stat().st_size
    with path.open("rb") as file:
        while left >= 16 and (length := struct.unpack("<Q4x", file.read(12))[0]) <= left - 16:
            yield file.read(length), int.from_bytes(file.read(4), "little")
            left -= length + 16
        if left >= 16 and length >= 2**31:
            raise OSError("it is not an event file, or is damaged")


def _hyperparameters(content: bytes) -> Settings:
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData  # type: ignore[import-untyped]

    given = HParamsPluginData.FromString(content).session_start_info.hparams
    kinds = {name: given[name].WhichOneof("kind") for name in sorted(given)}
    values = {name: as_setting(getattr(given[name], kind)) for name, kind in kinds.items() if kind}
    return {name: value for name, value in values.items() if value is not None}
