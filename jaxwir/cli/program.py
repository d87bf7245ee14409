"""A command line: its words to a verb, and any mistake to one line."""

import argparse
import gc
import io
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jaxwir
from jaxwir.errors import JaxwirError, reason, suggest


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise JaxwirError(f"{message}; see `{self.prog} --help`")


def _unless_a_late_read(unraisable: Any) -> None:
    """When one array of a damaged checkpoint fails, the reads still under way each print a traceback."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def _is_one_of_several() -> bool:
    return bool((hosts := sys.modules.get("jaxwir.runtime.hosts")) and hosts.several())


def _failed(status: int) -> int:
    """One of several processes leaves at once: JAX's orderly exit would wait for the others, which wait for it."""
    if _is_one_of_several():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    return status


class Program:
    def __init__(self, name: str, description: str, *, interrupted: str, default_verb: str) -> None:
        epilog = f"`{name} VERB --help` lists a verb's flags. JAXWIR_TRACEBACK=1 shows where an error came from."
        self._parser = _Parser(prog=name, description=description, epilog=epilog)
        self._parser.add_argument("--version", action="version", version=jaxwir.__version__)
        self._verbs = self._parser.add_subparsers(metavar="VERB", required=True)
        self._interrupted, self._default_verb = interrupted, default_verb

    def verb(self, action: Callable, summary: str, dotted: str = "", epilog: str = "") -> argparse.ArgumentParser:
        name = action.__name__[1:]
        added = self._verbs.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        added.set_defaults(action=action, dotted=dotted)
        return added

    def _parse(self, argv: list[str]) -> argparse.Namespace:
        verbs = self._verbs.choices
        if not argv:
            argv = ["--help"]
        elif argv[0].startswith("-") and argv[0] not in ("-h", "--help", "--version") and self._default_verb:
            argv = [self._default_verb, *argv]
        elif not argv[0].startswith("-") and argv[0] not in verbs:
            raise JaxwirError(f"there is no verb {argv[0]!r}; {suggest(argv[0], verbs)}")

        dotted = verbs[argv[0]].get_default("dotted") if argv[0] in verbs else ""
        fields, rest, words = {}, [], iter(argv)
        for word in words:
            is_field = bool(dotted) and word.startswith(dotted)
            # argparse would take the value, such as "-5:25:1", for a flag
            if (is_field or word in ("--snr_db", "--gain_db", "--flag")) and "=" not in word:
                word = f"{word}={next(words, '')}"
            if is_field:
                field, _, value = word.removeprefix(dotted).partition("=")
                fields[field] = value
            else:
                rest.append(word)
        args, unknown = self._parser.parse_known_args(rest)
        if unknown:
            verbs.get(argv[0], self._parser).error(f"unrecognized arguments: {' '.join(unknown)}")
        return argparse.Namespace(**vars(args), fields=fields)

    def run(self, argv: Sequence[str] | None) -> int:
        gc.set_threshold(100_000)  # importing and tracing make millions of objects, and collecting took a tenth of that
        sys.unraisablehook = _unless_a_late_read
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # for names that the terminal cannot show
        try:
            args = self._parse(list(sys.argv[1:] if argv is None else argv))
            args.action(args)
        except (JaxwirError, OSError) as error:
            if os.environ.get("JAXWIR_TRACEBACK"):
                raise
            print(f"{self._parser.prog}: {' '.join(str(error).splitlines())}", file=sys.stderr)
            return _failed(1)
        except KeyboardInterrupt:
            print(f"{self._parser.prog}: interrupted; {self._interrupted}", file=sys.stderr)
            return _failed(130)
        except Exception as error:
            if not _is_one_of_several():
                raise
            traceback.print_exc()
            print(f"{self._parser.prog}: {reason(error)}; if a host was lost, start them all again", file=sys.stderr)
            return _failed(1)
        return 0
