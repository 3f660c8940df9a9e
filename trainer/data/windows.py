"""Reading a corpus's windows in any order, from memory or from the disk.

A page fault waits for one read, where a disk is fast only with many in flight. So once a window turns out not
to be in memory, the system is told of all that follow it. Windows has no such advice, and reads them in turn.
"""

import mmap
import sys
from contextlib import suppress

import numpy as np

from .corpus import Corpus
from .split import Indices

_FIRST_PART = 8  # windows read before asking whether any came from the disk
_GROWTH = 16  # of each further part


class WindowReader:
    def __init__(self, corpus: Corpus, block_size: int) -> None:
        self.mapping, self.offset = corpus.mapping(), corpus.offset
        width = block_size + 1
        count = corpus.length // width
        self.rows = np.frombuffer(self.mapping, corpus.dtype, count * width, self.offset).reshape(
            count, width
        )
        if sys.platform != "win32":
            with suppress(OSError):  # it is only advice
                self.mapping.madvise(mmap.MADV_RANDOM)  # or each fault would read hundreds of kB around it

    def read(self, windows: Indices) -> Indices:
        """A row of `block_size` + 1 tokens for each of these windows."""
        tokens = np.empty((len(windows), self.rows.shape[1]), np.int64)
        faults = _disk_faults()
        start, stop = 0, _FIRST_PART
        while start < len(windows):
            if _disk_faults() > faults:
                stop = len(windows)
                self._request(windows[start:])
            tokens[start:stop] = self.rows[windows[start:stop]]
            start, stop = stop, stop * _GROWTH
        return tokens

    def _request(self, windows: Indices) -> None:
        """Start reading these from the disk, and do not wait."""
        size = self.rows.strides[0]
        starts = self.offset + windows * size
        into_page = starts % mmap.PAGESIZE
        spans = zip((starts - into_page).tolist(), (into_page + size).tolist(), strict=True)
        if sys.platform != "win32":
            with suppress(OSError):
                for page, length in spans:
                    self.mapping.madvise(mmap.MADV_WILLNEED, page, length)


def _disk_faults() -> int:
    """How often this process has waited for a page from the disk."""
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt
