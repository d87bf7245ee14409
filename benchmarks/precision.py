"""Is the weighted-AWGN sweep as precise as 10 draws at each SNR? Measured on a trained run.

    python benchmarks/precision.py RUN

Both estimators sweep the same test images under many noise seeds. Errors are in points of top-1.
"""

import argparse

import numpy as np

import jaxwir
from jaxwir.data import sources
from jaxwir.evaluation import sweep
from jaxwir.runs import train
from jaxwir.runtime import pure
from jaxwir.systems.e2e import assembly

SNR_DB, DRAWS = np.arange(26.0), 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("--images", type=int, default=64)
    parser.add_argument("--seeds", type=int, default=40)
    args = parser.parse_args()

    run = jaxwir.open_run(args.run)
    blueprint, _ = pure.outline(assembly.Assembly(run.config, len(run.classes)).builder())
    model, link = train.frozen(blueprint, run.weights()), assembly.link(run.config["channel"])
    test = sources.load(**run.config["data"]).test[np.arange(args.images)]

    # An image's place decides which of the lattice's nodes it meets, and that is a part of the error too.
    orders = [test[np.random.default_rng(seed).permutation(args.images)] for seed in range(args.seeds)]

    means = []
    for name, weighted in (("weighted", True), ("drawn", False)):
        simulated, plan = sweep.plan(link, SNR_DB, DRAWS, weighted=weighted)
        curves = [sweep.sweep(model, simulated, plan, x.images, x.labels, seed=seed) for seed, x in enumerate(orders)]
        top1 = 100 * np.array([curve.top1.mean for curve in curves])
        spread = top1.std(0, ddof=1)
        means.append(top1.mean(0))
        rms = np.sqrt(np.square(spread).mean())
        print(f"{name}: {plan.passes} passes; spread over seeds {rms:.2f} rms, {spread.max():.2f} at worst")
    print(f"largest gap between their means: {np.abs(means[0] - means[1]).max():.2f}")


if __name__ == "__main__":
    main()
