"""How many cores there are to work on."""


def cores() -> int:
    """Those that this process may use, by its affinity and by its container's quota."""
    from loky import cpu_count  # late, since `--help` has no use for it

    return int(cpu_count())
