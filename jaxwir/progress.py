"""What jaxwir tells the user while it works. It all goes to standard error."""

import sys

from tqdm import tqdm


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def bar(title: str, total: int, unit: str, initial: int = 0) -> tqdm:
    """A progress bar with the time left. No title, no bar; in a log file it writes twice a minute."""
    terminal = sys.stderr.isatty()
    return tqdm(
        desc=title,
        total=total,
        initial=initial,
        unit=unit,
        disable=not title,
        mininterval=0.2 if terminal else 30,
        maxinterval=60,
        delay=0.5 if terminal else 30,
        leave=not terminal,
    )
