def fit() -> None:
    """Fit scaling laws to a table of runs."""
