"""The command line: its words to a verb, and any mistake to one line."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import jaxwir
from jaxwir.errors import JaxwirError, suggest
from jaxwir.verbs import deploying, researching


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise JaxwirError(f"{message}; see `{self.prog} --help`")


def _parsers() -> tuple[_Parser, dict[str, Any]]:
    parser = _Parser(
        prog="jaxwir",
        description="Wireless image recognition. With no verb it trains: jaxwir --config=configs/e2e.py",
        epilog="`jaxwir VERB --help` lists a verb's flags. JAXWIR_TRACEBACK=1 shows where an error came from.",
    )
    parser.add_argument("--version", action="version", version=jaxwir.__version__)
    verbs = parser.add_subparsers(metavar="VERB", required=True)

    def verb(action: Any, summary: str, dotted: str = "", epilog: str = "") -> argparse.ArgumentParser:
        added = verbs.add_parser(
            action.__name__[1:], help=summary, description=summary, epilog=epilog, allow_abbrev=False
        )
        added.set_defaults(action=action, dotted=dotted)
        return added

    researching.add(verb)
    deploying.add(verb)
    return parser, verbs.choices


def _parse(argv: list[str]) -> argparse.Namespace:
    parser, verbs = _parsers()
    if not argv:
        argv = ["--help"]
    elif argv[0].startswith("-") and argv[0] not in ("-h", "--help", "--version"):
        argv = ["train", *argv]
    elif not argv[0].startswith("-") and argv[0] not in verbs:
        raise JaxwirError(f"there is no verb {argv[0]!r}; {suggest(argv[0], verbs)}")

    dotted = verbs[argv[0]].get_default("dotted") if argv[0] in verbs else ""
    fields, rest, words = {}, [], iter(argv)
    for word in words:
        is_field = bool(dotted) and word.startswith(dotted)
        # argparse would take "-5:25:1" for a flag
        if (is_field or word in ("--snr_db", "--gain_db")) and "=" not in word:
            word = f"{word}={next(words, '')}"
        if is_field:
            field, _, value = word.removeprefix(dotted).partition("=")
            fields[field] = value
        else:
            rest.append(word)
    return argparse.Namespace(**vars(parser.parse_args(rest)), fields=fields)


def _unless_a_late_read(unraisable: Any) -> None:
    """When one array of a damaged checkpoint fails, the reads still under way each print a traceback."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def main(argv: Sequence[str] | None = None) -> int:
    sys.unraisablehook = _unless_a_late_read
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the terminal cannot show
    try:
        args = _parse(list(sys.argv[1:] if argv is None else argv))
        args.action(args)
    except (JaxwirError, OSError) as error:
        if os.environ.get("JAXWIR_TRACEBACK"):
            raise
        print(f"jaxwir: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("jaxwir: interrupted; training and indexing resume where they were last saved", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
