"""The `jaxwir` command."""

import sys
from collections.abc import Sequence

from jaxwir.cli import deploying, researching
from jaxwir.cli.program import Program
from jaxwir.runtime import allocator


def main(argv: Sequence[str] | None = None) -> int:
    program = Program(
        "jaxwir",
        "Wireless image recognition. With no verb it trains: jaxwir --config=configs/e2e.py",
        interrupted="training and indexing resume where they were last saved",
        default_verb="train",
    )
    researching.add(program.verb)
    deploying.add(program.verb)
    return program.run(argv)


def command() -> int:
    """`main`, in a process that is jaxwir's own."""
    allocator.restart_with_huge_pages()
    return main()


if __name__ == "__main__":
    sys.exit(command())
