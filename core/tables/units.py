"""The multiples that headers and cells are written in."""

PF_DAY = 8.64e19

_PREFIXES = {"kilo": 3, "mega": 6, "giga": 9, "tera": 12, "peta": 15, "exa": 18, "zetta": 21, "yotta": 24}

# Powers of ten. "m" is never milli here: 125m is how model sizes are typed.
POWERS = {
    **dict.fromkeys(("k", "thousand", "thousands"), 3),
    **dict.fromkeys(("m", "mm", "mn", "mil", "mio", "million", "millions"), 6),
    **dict.fromkeys(("b", "g", "bn", "bil", "mrd", "billion", "billions"), 9),
    **dict.fromkeys(("t", "tn", "trillion", "trillions"), 12),
    **_PREFIXES,
}

# GFLOP, petaFLOPs, PF and the like.
FLOP_POWERS = {
    start + end: power
    for prefix, power in _PREFIXES.items()
    for start in (prefix, prefix[0])
    for end in ("flop", "flops")
} | {"gf": 9, "tf": 12, "pf": 15, "ef": 18, "zf": 21}

PF_DAYS = r"(?:pf|p(?:eta)?\W?flops?)(?:\W*s)?[\W_]*days?"
