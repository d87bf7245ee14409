"""One task of a pilot: load the model once, and work through a shard of files."""

import json
import os
import sys
from pathlib import Path

import msgpack

import jaxwir
from jaxwir.errors import JaxwirError
from jaxwir.io.files import write_whole
from jaxwir.serving import bulk, embedders


def run(shard: Path) -> None:
    job = json.loads(shard.read_text())
    origin = embedders.Origin(job["run"], job["weights"])
    if (halves := embedders.load(origin)).identity != job["identity"]:
        raise JaxwirError(f"{origin} holds another model on this node")
    chunks = getattr(bulk, job["work"])(halves, job["files"], len(job["files"]))
    outcomes = [outcome for chunk in chunks for outcome in chunk]
    write_whole(shard.with_suffix(".out"), msgpack.packb(outcomes, unicode_errors="replace"))


if __name__ == "__main__":
    os.chdir(sys.argv[2])  # where the user's plug-ins are
    jaxwir.tune()
    run(Path(sys.argv[1]))
