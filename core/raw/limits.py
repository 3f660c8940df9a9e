"""How large a table may be. A small file can unpack to a huge one, so sizes are checked beforehand."""

from ..errors import InputError

MAX_BYTES = 256 * 2**20  # after unpacking
MAX_ROWS = 2_000_000
MAX_COLUMNS = 5_000
_BYTES_A_CELL = 4  # what even an empty one takes


def check_size(*, size: int = 0, rows: int = 0, columns: int = 0) -> None:
    for over, limit in (
        (rows > MAX_ROWS, f"{MAX_ROWS:,} rows"),
        (columns > MAX_COLUMNS, f"{MAX_COLUMNS:,} columns"),
        (max(size, rows * columns * _BYTES_A_CELL) > MAX_BYTES, f"{MAX_BYTES >> 20} MiB, unpacked"),
    ):
        if over:
            raise InputError(f"The table is over the limit of {limit}. Keep fewer checkpoints or columns.")
