"""Ends the processes of a user's commands, however isoflop itself ends.

It runs as a script of its own, so it imports nothing of ours. It reads `+GROUP` and `-GROUP` lines, and
acts when its input closes.
"""

import os
import signal
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

# In a command's environment. It finds the children that left its group, as torchrun's do.
MARK = "ISOFLOP_JOB"
GRACE_SECONDS = 3.0


def _marked(mark: str) -> list[int]:
    """On Linux."""
    wanted = f"{MARK}={mark}".encode()
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if wanted in (path / "environ").read_bytes():
                found.append(int(path.name))
    return found


def end(groups: Collection[int], mark: str) -> None:
    """Ask first, so that a script can save its state and srun can cancel its step."""

    def send(number: int, targets: list[int]) -> bool:
        reached = False
        for target in targets:
            with suppress(OSError):
                os.kill(target, number)
                reached = True
        return reached

    def outside(pid: int) -> bool:
        with suppress(OSError):
            return os.getpgid(pid) not in groups
        return False

    def running() -> bool:
        """A group answers for as long as it has a zombie, which in a container can be for ever."""
        return bool(_marked(mark)) if sys.platform == "linux" else send(0, whole)

    whole = [-group for group in groups]  # as os.kill names a group
    deadline = time.monotonic() + GRACE_SECONDS
    if send(signal.SIGTERM, [*whole, *filter(outside, _marked(mark))]):
        while running() and time.monotonic() < deadline:
            time.sleep(0.02)
        send(signal.SIGKILL, [*whole, *_marked(mark)])


def main(mark: str) -> None:
    if os.fork():  # so as to be nobody's child: a Ray worker kills its own as it ends
        return
    groups = set[int]()
    for line in sys.stdin:
        if line.startswith("+"):
            groups.add(int(line[1:]))
        else:
            groups.discard(int(line[1:]))
    end(groups, mark)


if __name__ == "__main__":
    main(sys.argv[1])
