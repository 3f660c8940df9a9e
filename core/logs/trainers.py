"""Files in formats of the trainers' own: Hugging Face's state, TensorBoard's events, and configs."""

import hashlib
import json
import math
import re
import struct
import tomllib
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np

from ..errors import InputError
from ..files import decode
from ..raw.headers import Hints, says
from .log import Log, RunConfig, Series, as_setting, flatten
from .restarts import last_attempt, merge
from .rows import tidy

# Hugging Face's Trainer.
STATE_FILE = "trainer_state.json"
_EVALUATION_FILE = "eval_results.json"
_MODEL_FILE = "config.json"
_TOKENS = "num_input_tokens_seen"
_FLOPS = "total_flos"
CHECKPOINT = re.compile(r"checkpoint-(\d+)")
WHOLE_BATCH = "batch_size"  # in sequences
_SAVED = "_saved_weights"
_NO_CONFIG = (
    "The Trainer's total_flos is 6 FLOPs a token for each parameter but the input embeddings, so it counts "
    "an untied head and every expert. With the model's config.json beside its log, those are told apart."
)
_UNKNOWN_EXPERTS = (
    "The Trainer's total_flos counts every expert, and the share that a token uses cannot be told from this "
    "log and its config.json. So it gives neither parameters nor FLOPs."
)

# TensorBoard.
_SPLIT = "train|training|val|valid|validation|eval|test"
_HPARAMS = r"\d{9,}\.\d+"  # PyTorch's add_hparams writes to a folder named after the time
_SETTINGS_AS_TEXT = ("args/text_summary", "model_config/text_summary", "config/text_summary")
_OPENING_RECORDS = 8
_FRAME_BYTES = 16  # around each record: its length and two checksums
_FLOAT_TYPES = (1, 2)  # TensorFlow's numbers for float and double

_CONFIG_FILE = re.compile(
    r"(?!generation|tokenizer|preprocessor|adapter)(?:.*[-_.])?"
    r"(?:hparams|hyperparam(?:eter)?s|args|arguments|config|cfg|settings|options|flags)\.(?:json|ya?ml|toml)"
    r"|params\.(?:ya?ml|toml)",
    re.IGNORECASE,
)
_MOST_CONFIG_BYTES = 2**20


def latest_state(folder: Path, names: Collection[str]) -> Path | None:
    """The state that got furthest, in a folder that holds `names` or in one of its checkpoints."""
    saved = sorted((int(found[1]), name) for name in names if (found := CHECKPOINT.fullmatch(name)))
    paths = (folder / name / STATE_FILE for _, name in reversed(saved))
    checkpoint = next(filter(Path.is_file, paths), None)
    if STATE_FILE not in names:
        return checkpoint
    # The folder's own is stale if training was later resumed and taken further.
    with (folder / STATE_FILE).open("rb") as file:
        step = re.search(rb'"global_step":\s*(\d+)', file.read(4096))
    stale = checkpoint and step and int(checkpoint.parent.name.rpartition("-")[2]) > int(step[1])
    return checkpoint if stale else folder / STATE_FILE


def is_state(value: object) -> TypeGuard[dict[str, Any]]:
    return isinstance(value, dict) and isinstance(value.get("log_history"), list) and "global_step" in value


def read_state(state: dict[str, Any], folder: Path) -> Log:
    """`folder` may hold the model's config.json, and the evaluation that followed training."""
    try:
        return _read_state(state, folder)
    except (TypeError, KeyError, AttributeError, OverflowError, ValueError) as error:
        raise InputError(f"it is not as Hugging Face's Trainer writes it ({error!r}).") from None


def _read_state(state: dict[str, Any], folder: Path) -> Log:
    end, planned, history = float(state["global_step"]), state.get("max_steps", 0), state["log_history"]
    run_folder = folder.parent if CHECKPOINT.fullmatch(folder.name) else folder
    if end >= planned and (run_folder / _EVALUATION_FILE).is_file():
        history = [*history, json.loads(decode((run_folder / _EVALUATION_FILE).read_bytes())) | {"step": end}]
    series = _history(history)
    tokens, flops = float(state.get(_TOKENS) or 0), float(state.get(_FLOPS) or 0)
    if tokens and _TOKENS not in series:
        series[_TOKENS] = Series(np.array([end]), np.array([tokens]))
    if flops:
        series[_FLOPS] = Series(np.array([end]), np.array([flops]))
    series.pop("perplexity", None)  # of eval_loss, in the example scripts
    configs = (
        folder / _MODEL_FILE,
        run_folder / _MODEL_FILE,
        *run_folder.glob(f"checkpoint-*/{_MODEL_FILE}"),
    )
    config = next(filter(Path.is_file, configs), None)
    settings = flatten({"micro_batch_size": state.get("train_batch_size")})
    stopped = state.get("stateful_callbacks", {}).get("TrainerControl", {}).get("args", {})
    finished = end >= planned or "train_loss" in series or bool(stopped.get("should_training_stop"))
    series.pop("train_loss", None)
    if config:
        with suppress(InputError):  # with a damaged config, the counts are as with none
            settings |= read_config_file(config) | _saved_params(config.parent)
    log = Log(series=series, settings=settings, reached=end, planned=planned or None, finished=finished)
    return as_the_trainer_means(log)


def _history(history: list[dict[str, Any]]) -> dict[str, Series]:
    series = {}
    steps = np.array([entry["step"] for entry in history], float)
    for name in dict.fromkeys(name for layout in dict.fromkeys(map(tuple, history)) for name in layout):
        values = [entry.get(name) for entry in history] if name != "step" else []
        own = steps
        if not set(map(type, values)) <= {int, float}:
            rows = [row for row, value in enumerate(values) if type(value) in (int, float)]
            own, values = steps[rows], [values[row] for row in rows]
        if values:
            # A second evaluation at the last step may be of other data, or of the best checkpoint.
            own, firsts = np.unique(own, return_index=True)
            series[name] = Series(own, np.array(values, float)[firsts])
    return series


def _saved_params(folder: Path) -> RunConfig:
    """From the headers of the saved weights, which hold a tied table once."""
    from safetensors import SafetensorError, safe_open

    total = 0
    for path in folder.glob("model*.safetensors"):
        try:
            with safe_open(path, "numpy") as file:
                total += sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
        except (SafetensorError, OSError):  # such as a pointer to a file that was not fetched
            return {}
    return {_SAVED: float(total)} if total else {}


def _tag(log: Log, name: str) -> str:
    """TensorBoard has the Trainer's names after "train/"."""
    return f"train/{name}" if name not in log.series and f"train/{name}" in log.series else name


def as_the_trainer_means(log: Log) -> Log:
    """Without what looks like a last loss and is none. Any other trainer's log stays as it is."""
    series, summary = dict(log.series), dict(log.summary)
    last = {name: float(x.values[-1]) for name, x in series.items()} | summary
    steps_a_second = last.get(_tag(log, "train_steps_per_second"))
    if steps_a_second:
        # Logged once training ends, beside a loss that is the mean over the whole run.
        series.pop(_tag(log, "train_loss"), None)
        summary.pop(_tag(log, "train_loss"), None)
        # Only here does it give the whole batch, with accumulation and every device.
        batch = last.get(_tag(log, "train_samples_per_second"), 0) / steps_a_second
        is_whole = 1 <= batch < 1e9 and abs(batch - round(batch)) < 0.25 and batch * 1e-3 < steps_a_second
        log = replace(log, finished=True)
        if is_whole:
            log = log.with_settings({WHOLE_BATCH: float(round(batch))})
    loss, norm = series.get(_tag(log, "loss")), series.get(_tag(log, "grad_norm"))
    if loss and norm and loss.values[-1] == 0 and not np.isfinite(norm.values[-1]):
        # It logs the mean of its finite losses, which is zero once there are none.
        series[_tag(log, "loss")] = Series(loss.steps, np.where(loss.values == 0, np.nan, loss.values))
    return replace(log, series=series, summary=summary)


def with_true_counts(log: Log, context: int | None = None) -> Log:
    """The Trainer's FLOPs are 6 a token for each parameter outside its input embeddings.

    By the model's config, the experts that a token leaves out come off them, and an untied head is an
    embedding. Call this once, when the log has all its settings. `context` is the length of a
    sequence, where the caller knows it.
    """
    tokens_name, flops_name = _tag(log, _TOKENS), _tag(log, _FLOPS)
    series, config = dict(log.series), log.settings
    settings = {name: value for name, value in config.items() if name != _SAVED}
    if flops_name not in series or not 0 < series[flops_name].values[-1] < math.inf:
        return replace(log, settings=settings) if _SAVED in config else log
    end, flops = series[flops_name].steps[-1], float(series[flops_name].values[-1])
    width, vocabulary = _number(config, "hidden_size", "n_embd", "d_model"), _number(config, "vocab_size")
    positions = _positions(config)
    inputs = None if positions is None else (vocabulary + positions) * width
    if tokens_name not in series and inputs and _number(config, _SAVED) > inputs:
        tokens = flops / (6 * (_number(config, _SAVED) - inputs))
        if abs(tokens - round(tokens)) < 0.01:  # it is, unless more or less was saved than was counted
            series[tokens_name] = Series(np.array([end]), np.array([float(round(tokens))]))
    batch = _number(config, WHOLE_BATCH)
    if tokens_name not in series and context and batch:
        series[tokens_name] = Series(np.array([end]), np.array([end * batch * context]))
    counted = 0  # the parameters that the Trainer's FLOPs are for
    seen = _tokens_at(series[tokens_name], end) if tokens_name in series else 0
    if seen > 0:
        counted = round(flops / (6 * seen))
        series[flops_name] = Series(series[tokens_name].steps, series[tokens_name].values * (flops / seen))
    if not (width and vocabulary):
        return replace(log, series=series, settings=settings, notes=(_NO_CONFIG,))

    head = vocabulary * width if config.get("tie_word_embeddings") == "false" else 0
    experts = _routed_and_idle(config, width)
    if not experts or (experts[0] and counted - experts[0] - head < width**2):
        del series[flops_name]
        return replace(log, series=series, settings=settings, notes=(_UNKNOWN_EXPERTS,))
    if counted > head:
        idle = experts[1]
        series[flops_name] = Series(
            series[flops_name].steps, series[flops_name].values * (1 - idle / counted)
        )
        settings["non_embedding_params"] = counted - idle - head
        if inputs:
            settings["embedding_params"] = inputs + head
    return replace(log, series=series, settings=settings)


def _tokens_at(tokens: Series, step: float) -> float:
    return tokens.at(step) or float(tokens.values[-1] * step / max(tokens.steps[-1], 1))


def _number(config: RunConfig, *names: str) -> float:
    """The first of these that the config gives, or else zero."""
    return next((x for x in map(config.get, names) if isinstance(x, float) and x > 0), 0)


def _routed_and_idle(config: RunConfig, width: float) -> tuple[float, float] | None:
    """The parameters of routed experts, and of those that a token leaves out. None if they cannot be told."""
    experts = _number(config, "num_local_experts", "num_experts", "n_routed_experts")
    if experts <= 1:
        return 0, 0
    chosen = _number(config, "num_experts_per_tok")
    inner = _number(config, "moe_intermediate_size", "intermediate_size")
    spacing = [
        value for name, value in config.items() if says(name, "sparse step|layer (?:step|freq|period)")
    ]
    layers = _number(config, "num_hidden_layers") - _number(config, "first_k_dense_replace")
    if not (chosen and inner and layers > 0) or any(value != 1 for value in spacing):
        return None
    routed = layers * experts * 3 * width * inner  # each is a gated MLP
    return routed, routed * (1 - chosen / experts)


def _positions(config: RunConfig) -> float | None:
    """The rows of a learned table of positions. None if the config does not show whether there is one."""
    if any(says(name, "rope|rotary|alibi") for name in config):
        return 0
    return _number(config, "n_positions") or None


def is_part_of_run(name: str, beside_events: bool) -> bool:
    """Whether a folder's events belong to the run above it, as those of Keras and of add_scalars do."""
    return bool(re.fullmatch(rf".*_(?:{_SPLIT})|{_HPARAMS}|{_SPLIT}" if beside_events else _SPLIT, name))


def read_events(folder: Path, files: Sequence[Path], hints: Hints) -> tuple[Log, str]:
    """The scalars and hyperparameters of the run in `folder`, and a digest of them."""
    attempts: list[Log] = []
    final: dict[str, Series] = {}
    settings: RunConfig = {}
    digest = hashlib.sha256()
    for path in sorted(files, key=lambda path: path.name):  # their names begin with the time
        inner = "" if path.parent == folder else path.parent.name
        is_final = re.fullmatch(_HPARAMS, inner)
        series = {}
        for tag, points in _scalars(path, settings).items():
            name = tag
            if inner and not is_final:
                name = inner if "_" in inner else f"{inner}/{tag}"
            series[name] = last_attempt(points)
            digest.update(name.encode() + points.steps.tobytes() + points.values.tobytes())
        if is_final:
            final |= series
        else:
            attempts.append(Log(series=series, named_losses=hints.losses))
    log = merge(attempts or [Log(named_losses=hints.losses)])
    summary = {} if log.losses else {name: float(series.values[-1]) for name, series in final.items()}
    return tidy(as_the_trainer_means(replace(log, summary=summary, settings=settings))), digest.hexdigest()


def read_opening_settings(path: Path) -> RunConfig:
    """Those at the start of a file. Nothing if it cannot be read."""
    settings: RunConfig = {}
    with suppress(InputError):
        _scalars(path, settings, _OPENING_RECORDS)
    return settings


def _scalars(path: Path, settings: RunConfig, most: int | None = None) -> dict[str, Series]:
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
        while left >= _FRAME_BYTES:
            (length,) = struct.unpack("<Q4x", file.read(12))
            if length > left - _FRAME_BYTES:
                if length >= 2**31:
                    raise OSError("it is not an event file, or is damaged")
                return
            yield file.read(length), int.from_bytes(file.read(4), "little")
            left -= length + _FRAME_BYTES


def _hyperparameters(content: bytes) -> RunConfig:
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData  # type: ignore[import-untyped]

    given = HParamsPluginData.FromString(content).session_start_info.hparams
    kinds = {name: given[name].WhichOneof("kind") for name in sorted(given)}
    values = {name: as_setting(getattr(given[name], kind)) for name, kind in kinds.items() if kind}
    return {name: value for name, value in values.items() if value is not None}


def is_config_file(name: str) -> bool:
    return _CONFIG_FILE.fullmatch(name) is not None


def read_config_file(path: Path) -> RunConfig:
    import yaml

    try:
        if path.stat().st_size > _MOST_CONFIG_BYTES:
            raise ValueError("settings take under 1 MiB")
        text, suffix = decode(path.read_bytes()), path.suffix.lower()
        if suffix in (".yaml", ".yml"):
            # This loader builds only text, lists and mappings, and ignores tags that name Python classes.
            return flatten(yaml.load(text, yaml.BaseLoader))
        return flatten(tomllib.loads(text) if suffix == ".toml" else json.loads(text))
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {path}: {' '.join(str(error).split())}.") from None
