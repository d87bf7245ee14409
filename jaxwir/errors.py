"""The one exception that stands for a user's mistake."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator
from pathlib import Path


class JaxwirError(Exception):
    """A fault that the user can mend. The command line prints its message and no traceback."""


def reason(error: Exception) -> str:
    """Any failure in one line."""
    first = next(iter(str(error).strip().splitlines()), "")
    return first if isinstance(error, JaxwirError) else f"{type(error).__name__}: {first}"


@contextlib.contextmanager
def blamed_on(what: str) -> Iterator[None]:
    """Turn any failure of a user's code into one line that says whose it is."""
    try:
        yield
    except JaxwirError:
        raise
    except Exception as error:
        raise JaxwirError(f"{what} failed: {reason(error)}") from error


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of an error message: the nearest choice, or else all of them."""
    known = sorted(choices)
    folded = {choice.casefold(): choice for choice in known}
    if nearest := difflib.get_close_matches(word.casefold(), folded, n=1):
        return f"did you mean {folded[nearest[0]]!r}?"
    return f"the choices are {', '.join(known) or 'none'}"


def require_format(path: Path, version: int, latest: int) -> None:
    """Refuse what a later release stored."""
    if version > latest:
        raise JaxwirError(f"{path} has format {version}, and this jaxwir reads up to {latest}; upgrade jaxwir")
