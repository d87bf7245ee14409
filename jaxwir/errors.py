"""The one exception that stands for a user's mistake."""

import difflib
from collections.abc import Iterable


class JaxwirError(Exception):
    """A fault that the user can mend. The command line prints its message and no traceback."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of an error message: the nearest choice, or else all of them."""
    known = sorted(choices)
    if nearest := difflib.get_close_matches(word, known, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"the choices are {', '.join(known) or 'none'}"
