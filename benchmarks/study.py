"""The study case: codecs for six training SNRs on one frozen front, together and as six runs of jaxwir."""

import functools

from benchmarks.e2e import CLASSES, TINY, Bench
from benchmarks.timing import Cases, Options, Result, Side, Work, contest
from benchmarks.training import our_steps
from jaxwir.runtime import pure
from jaxwir.systems.e2e.assembly import Assembly
from jaxwir.systems.e2e.together import Group
from jaxwir.training.steps import Stage

TRAIN_SNR_DB = (0, 5, 10, 15, 20, 25)


def _steps(bench: Bench, blueprint: pure.Blueprint, weights: pure.Weights, stage: Stage) -> Work:
    batch, steps = (4, 2) if bench.options.size == "tiny" else (64, 5)
    augment, examples = bench.parts.augment(), bench.examples(4 * batch)
    return our_steps(blueprint, weights, stage, augment, examples, classes=CLASSES, batch=batch, steps=steps)


def _together(bench: Bench) -> Work:
    members = [Assembly(bench.settings | {"train_snr_db": snr_db}, CLASSES) for snr_db in TRAIN_SNR_DB]
    group = Group(members, members[0].check_backbone())
    backbone = {name: x for name, x in bench.weights.items() if name.startswith(("pixels.", "backbone."))}
    return _steps(bench, group.blueprint(), group.first_weights(backbone), group.stage())


def _apart(bench: Bench) -> Work:
    alone = _steps(bench, bench.blueprint(), bench.weights, bench.parts.stages()[1])
    return lambda: [alone() for _ in TRAIN_SNR_DB]


def _codecs(options: Options) -> Result:
    bench = Bench(options, TINY if options.size == "tiny" else {})
    assert bench.weights  # made once, and outside the sides' times
    together, apart = (Side(functools.partial(prepare, bench)) for prepare in (_together, _apart))
    return contest(
        together, {f"{len(TRAIN_SNR_DB)} runs of jaxwir": apart}, 1 if options.size == "tiny" else 3, options
    )


def cases(options: Options) -> Cases:
    return {"study_codecs": functools.partial(_codecs, options)}
