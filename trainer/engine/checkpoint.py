"""A run's checkpoint, which is a safetensors file with a checksum, and the thread that sends it.

Format 1 also held a variance for the weights that Muon updates, which is always zero.
"""

import hashlib
import io
import json
import logging
import struct
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from ...core.errors import InputError
from ..cell import Cell

log = logging.getLogger(__name__)

FORMAT = 2
_LENGTH = struct.Struct("<Q")  # of the header, at the start of a file


class Snapshot:
    """Tensors as they are now, copied straight to their places in the file. Only this need stop training.

    The library's `save` would copy them twice more, and hold the interpreter's lock meanwhile.
    """

    def __init__(self, tensors: dict[str, Tensor], cell: Cell) -> None:
        self.cell = cell
        checksum = torch.zeros(hashlib.sha256().digest_size, dtype=torch.uint8)
        tensors = tensors | {"format": torch.tensor(FORMAT), "checksum": checksum}
        entries = _entries(tensors)
        header = json.dumps(entries).encode()
        header += b" " * (-len(header) % 8)
        data_start = _LENGTH.size + len(header)
        self.file = io.BytesIO(bytes(data_start + sum(tensor.nbytes for tensor in tensors.values())))
        self.file.write(_LENGTH.pack(len(header)) + header)
        data = torch.frombuffer(self.file.getbuffer(), dtype=torch.uint8, offset=data_start)
        self.tensors = {}
        for name, tensor in tensors.items():
            start, stop = entries[name]["data_offsets"]
            self.tensors[name] = data[start:stop].view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())

    def finish(self) -> bytes:
        """Add the checksum, and give the file. Call it once, on any thread."""
        self.tensors.pop("checksum").copy_(_checksum(self.tensors, self.cell))
        self.tensors.clear()  # with no view left, the file is handed over and not copied
        return self.file.getvalue()


def _entries(tensors: dict[str, Tensor]) -> dict[str, Any]:
    """A safetensors header. The widest types come first, so that every tensor is aligned."""
    empty = safetensors.torch.save({name: torch.empty(0, dtype=t.dtype) for name, t in tensors.items()})
    entries: dict[str, Any] = json.loads(empty[_LENGTH.size :])  # with the library's name for each type
    start = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        entries[name] |= {"shape": tensor.shape, "data_offsets": (start, start + tensor.nbytes)}
        start += tensor.nbytes
    return entries


def read_checkpoint(checkpoint: bytes, cell: Cell, adamw_start: int) -> dict[str, Tensor] | None:
    """Its tensors in the present format, or None if it is damaged. `adamw_start` is the `Optimizer`'s."""
    try:
        tensors = safetensors.torch.load(checkpoint)
        whole = torch.equal(tensors.pop("checksum"), _checksum(tensors, cell))
    except (SafetensorError, KeyError):
        whole = False
    if not whole:
        log.warning("The checkpoint of %s is truncated or damaged, so that cell starts again.", cell.id)
        return None
    version = int(tensors["format"])
    if version > FORMAT:
        raise InputError(
            f"The checkpoint of {cell.id} has format {version}, from a newer isoflop. Upgrade to continue it."
        )
    if version == 1:
        tensors["variance"] = tensors["variance"][adamw_start:]
    return tensors


def _checksum(tensors: dict[str, Tensor], cell: Cell) -> Tensor:
    # Up to the fork, a checkpoint serves every branch of the trunk.
    owner = cell.trunk if cell.trunk and len(tensors["losses"]) <= cell.fork else cell.id
    total = hashlib.sha256(owner.encode())
    for name in sorted(tensors):
        total.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return torch.tensor(list(total.digest()), dtype=torch.uint8)


class Sender:
    """Finishes snapshots and delivers them on a thread of its own, one at a time and so in order.

    A delivery's error is raised by the next call here. Leaving its `with` waits for the last delivery.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._delivery: Future[None] | None = None

    def send(self, snapshot: Snapshot, deliver: Callable[[bytes], None]) -> None:
        self.wait()
        self._delivery = self._thread.submit(lambda: deliver(snapshot.finish()))

    def check(self) -> None:
        """Raise the error of a delivery that has failed, without waiting for one that is under way."""
        if self._delivery and self._delivery.done():
            self.wait()

    def wait(self) -> None:
        if self._delivery:
            self._delivery.result()
        self._delivery = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._thread.shutdown()
        if error is None:
            self.wait()
        elif self._delivery and self._delivery.exception() not in (None, error):  # training's error goes on
            log.warning("A checkpoint could not be saved: %s", self._delivery.exception())
