"""The study case: codecs for six training SNRs on one frozen front, together and as six runs of jaxwir."""

from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks.e2e import CLASSES, SIZES, Bench
from benchmarks.timing import Result, race
from benchmarks.training import our_steps
from jaxwir.data.dataset import Split
from jaxwir.systems.e2e.assembly import Assembly
from jaxwir.systems.e2e.together import Group

CASES = ("study",)
TRAIN_SNR_DB = (0, 5, 10, 15, 20, 25)


def run(_cases: Sequence[str], size: str, *, parallel: bool) -> Iterator[Result]:
    bench = Bench(SIZES[size])
    bench.initialise()
    members = [Assembly(bench.settings | {"train_snr_db": snr_db}, CLASSES) for snr_db in TRAIN_SNR_DB]
    group, stage = Group(members, members[0].check_backbone()), members[0].stages()[1]
    sizes: dict[str, Any] = {
        "classes": CLASSES,
        "batch": 4 if size == "tiny" else stage.recipe.batch_size,
        "steps": bench.size.train_steps,
    }
    shared = members[0].augment(), Split(bench.images, bench.labels, bench.labels)
    backbone = {name: x for name, x in bench.weights.items() if name.startswith(("pixels.", "backbone."))}

    together, notes = our_steps(group.blueprint(), group.first_weights(backbone), group.stage(), *shared, **sizes)
    alone, own_notes = our_steps(bench.blueprint(), bench.weights, stage, *shared, **sizes)
    together(), alone()  # type: ignore[func-returns-value]
    peers = {f"{len(members)} runs of jaxwir": lambda: [alone() for _ in members]}
    case = f"study_codecs_{len(members)}x{sizes['steps']}x{sizes['batch']}"
    yield race(case, together, peers, bench.size.rounds, **notes, one_run_compile_s=own_notes["ours_compile_s"])
