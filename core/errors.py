"""The one error that is the user's to mend, and how a message names an option."""


class InputError(ValueError):
    """Bad input. The message names the cause and the remedy; commands print it and exit 2."""


def option(name: str, value: object = None) -> str:
    """An option as Python spells it: `max_loss`, or `run='none'`. The command line respells it as a flag."""
    return f"`{name}`" if value is None else f"`{name}={value!r}`"


def flag(name: str) -> str:
    """An option as the command line spells it. Training settings are always named so."""
    return "--" + name.replace("_", "-")


def check_predicted_a(a: float | None) -> None:
    if a is not None and not 0 <= a <= 1:
        raise InputError(
            f"{option('predicted_a')} is the exponent in N* ∝ C^a, between 0 and 1, unlike {a:g}."
        )
