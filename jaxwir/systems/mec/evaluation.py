"""The rows of a mec run: classification and retrieval, for each thing that the device might send."""

import io
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from jaxwir.data import images
from jaxwir.data.dataset import Split
from jaxwir.evaluation import estimators
from jaxwir.evaluation.halves import Halves, classify, embed
from jaxwir.evaluation.inference import Call
from jaxwir.evaluation.nearest import unit
from jaxwir.io import packing
from jaxwir.report.results import SplitName
from jaxwir.systems.mec.assembly import Assembly
from jaxwir.systems.mec.report.rows import JPEG_QUALITY, RECALL_AT, ClassRow, Row, Scheme

_SCORES = 2**22  # held at a time by each thread


def retrieval(
    queries: Float[np.ndarray, "queries width"], labels: np.ndarray, gallery: np.ndarray, gallery_labels: np.ndarray
) -> tuple[Int[np.ndarray, " queries"], Float[np.ndarray, " queries"]]:
    """For each query: the rank, from 1, of the nearest image of its class, and the average precision over all of them.

    Images with equal scores all take the last of their ranks, so a constant feature earns nothing.
    """
    queries, gallery = unit(queries), unit(gallery)
    members = {label: np.flatnonzero(gallery_labels == label) for label in np.unique(labels)}

    def measure(one: tuple[np.ndarray, int]) -> tuple[int, np.floating]:
        distances, label = one
        own = np.sort(distances[members[label]])
        ranks = np.searchsorted(np.sort(distances[distances <= own[-1]]), own, "right")
        return ranks[0], np.mean(np.searchsorted(own, own, "right") / ranks)

    found: list[tuple] = []
    step = max(_SCORES // len(gallery), 1)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for start in range(0, len(queries), step):
            found += pool.map(measure, zip(-queries[start : start + step] @ gallery.T, labels[start:], strict=False))
    first, precision = zip(*found, strict=True)
    return np.array(first), np.array(precision)


def _saved(pixels: np.ndarray, format: str, **options: int) -> list[bytes]:
    def save(one: images.Pixels) -> bytes:
        Image.fromarray(one).save(file := io.BytesIO(), format, **options)
        return file.getvalue()

    return list(images.in_parallel(save, list(pixels), format))


def _received(halves: Halves, pixels: np.ndarray) -> Iterator[tuple[dict[Scheme, float], np.ndarray]]:
    """The features that the server ends up with, and the mean bytes of each scheme that gives them."""
    features = halves.embed(pixels, title="queries")
    lossless = float(np.mean([len(file) for file in _saved(pixels, "PNG")]))
    yield {"features": features[0].nbytes, "png": lossless}, features
    packets = packing.pack(features)
    yield {"packed": packets[0].nbytes}, packing.unpack(packets)
    files = _saved(pixels, "JPEG", quality=JPEG_QUALITY, optimize=True)
    seen = np.stack(list(images.in_parallel(lambda file: images.decode(file, halves.image_size), files, "read")))
    yield {"jpeg": float(np.mean([len(file) for file in files]))}, halves.embed(seen, title="queries")


def evaluate(halves: Halves, queries: Split, gallery: Split, split: SplitName) -> tuple[list[Row], list[ClassRow]]:
    known, rows, by_class = halves.embed(gallery.images, title="gallery"), [], []
    for sizes, features in _received(halves, queries.images):
        guesses = np.argsort(-halves.classify(features), 1, kind="stable")[:, :5] == queries.labels[:, None]
        first, precision = retrieval(features, queries.labels, known, gallery.labels)
        top1, low, high = estimators.grouped_accuracy(guesses[:, 0], queries.digests)
        shares = top1, low, high, guesses.any(1).mean(), *((first <= k).mean() for k in RECALL_AT), precision.mean()
        measures = [round(float(share), 6) for share in shares]
        counts = {"images": len(queries), "gallery": len(gallery), "split": split}
        rows += [Row(scheme, round(size, 1), *measures, **counts) for scheme, size in sizes.items()]  # type: ignore
        for label in np.unique(queries.labels).tolist() if "features" in sizes else ():
            own = queries.labels == label
            recall, mean_precision = (round(float(values[own].mean()), 6) for values in (guesses[:, 0], precision))
            by_class.append(ClassRow(label, halves.classes[label], recall, mean_precision, int(own.sum()), split))
    return sorted(rows, key=lambda row: row.point), by_class


def calls(assembly: Assembly) -> list[Call]:
    """What `evaluate` runs on the devices."""
    side, features = assembly.settings.data.image_size, np.zeros(assembly.settings.features, np.float32)
    return [Call(embed, (np.zeros((side, side, 3), np.uint8),)), Call(classify, (features,))]
