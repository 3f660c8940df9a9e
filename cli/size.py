def size() -> None:
    """Size a model."""
