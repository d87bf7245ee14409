"""Accuracy at any list of SNRs, in one compiled pass that runs the device half once."""

import functools
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Key

from jaxwir.channels import Link, Symbols
from jaxwir.evaluation import estimators
from jaxwir.evaluation.estimators import Accuracy, Plan
from jaxwir.evaluation.inference import Call, Frozen

TOP = 5
Scores = Float[np.ndarray, "2 snrs images"]  # top-1, and top-5

# The compiled program has room for this many passes (or a power of two above) and skips the unused
# ones, so that another list of SNRs needs no compiling.
_ROOM = 1024


class System(Protocol):
    """What the sweep needs of a model. Nothing but symbols reaches `receive`."""

    def transmit(self, inputs: Array) -> Symbols: ...

    def receive(self, symbols: Symbols) -> Float[Array, "batch classes"]: ...


class Curve(NamedTuple):
    top1: Accuracy
    top5: Accuracy


def noise_keys(seed: Array | np.uint32, rows: Int[Array, " batch"], tags: Array | int) -> Key[Array, " batch"]:
    """One key for each image and draw, whatever the batch size and the device count."""

    def of_image(row: Array, tag: Array | int) -> Array:
        return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), tag), row)

    return jax.vmap(of_image, (0, 0 if np.ndim(tags) else None))(rows, tags)


def rank(logits: Float[Array, "batch classes"], labels: Int[Array, " batch"]) -> Int[Array, " batch"]:
    """How many classes come before the true one, up to `TOP`. Ties go to the lower class, and NaN is a miss."""
    own = jnp.take_along_axis(logits, labels[:, None], axis=1)
    ahead = (logits > own) | ((logits == own) & (jnp.arange(logits.shape[1]) < labels[:, None]))
    return jnp.where(jnp.isnan(logits).any(1), TOP, ahead.sum(1).clip(max=TOP)).astype(jnp.uint8)


class _Passes(NamedTuple):
    snr_db: Float[np.ndarray, "room phases"]
    tags: Int[np.ndarray, "room phases"]
    used: int
    seed: np.uint32

    @classmethod
    def of(cls, plan: Plan, seed: int, room: int = 0) -> "_Passes":
        room = room or max(_ROOM, 1 << (plan.passes - 1).bit_length())
        snr_db, tags = (np.pad(x.T, ((0, room - plan.passes), (0, 0))) for x in (plan.snr_db, plan.tags))
        return cls(snr_db.astype(np.float32), tags.astype(np.uint32), plan.passes, np.uint32(seed))

    def draw(self, rows: Array, index: Array) -> tuple[Key[Array, " batch"], Float[Array, " batch"]]:
        """Each image's key and SNR in one pass."""
        phases = rows % self.tags.shape[1]
        return noise_keys(self.seed, rows, self.tags[index, phases]), self.snr_db[index, phases]


def _group(rows: int) -> int:
    """How many passes are vectorised. It divides the room."""
    return 2 if rows >= 16 * jax.sharding.get_abstract_mesh().size else 8


def _ranks(system: System, link: Link, rows: Array, inputs: Array, labels: Array, passes: _Passes) -> Array:
    """The true class's rank, for each image and pass. Passes are vectorised in groups, which bounds memory."""
    group = _group(len(rows))
    symbols = system.transmit(inputs)

    def send(index: Array) -> Symbols:
        keys, snr_db = passes.draw(rows, index)
        return link(keys, symbols, snr_db)

    def one_group(index: Array, ranks: Array) -> Array:
        received = jax.vmap(send, out_axes=1)(index * group + jnp.arange(group))
        found = rank(system.receive(received.reshape(len(rows) * group, -1)), labels.repeat(group))
        return lax.dynamic_update_slice_in_dim(ranks, found.reshape(len(rows), group), index * group, axis=1)

    empty = jnp.zeros((len(rows), len(passes.tags)), jnp.uint8)
    return lax.fori_loop(0, -(-passes.used // group), one_group, empty)


def plan(link: Link, snr_db: np.ndarray, draws: int, *, weighted: bool = True) -> tuple[Link, Plan]:
    """The link to simulate and its passes: weighted AWGN where that is exact and allowed, else plain draws."""
    if weighted and (faded := link.as_faded_awgn()):
        return faded[0], estimators.weighted(snr_db, draws, faded[1])
    return link, estimators.drawn(snr_db, draws)


def call(link: Link, plan: Plan, example: np.ndarray) -> Call:
    """What `sweep` runs on inputs like this one."""
    passes = _Passes.of(plan, 0)
    return Call(_ranks, (example, np.int32(0)), (passes,), (link,), lambda rows: -(-plan.passes // _group(rows)))


def _scored(
    system: Frozen, link: Link, plan: Plan, inputs: np.ndarray, labels: np.ndarray, seed: int, title: str
) -> Iterator[tuple[np.ndarray, Scores]]:
    """A few rows at a time, with their scores."""
    passes = _Passes.of(plan, seed)
    for rows, ranks in system.map(_ranks, (inputs, labels), passes, static=(link,), title=title):
        yield rows, np.array([plan.scores(rows, ranks[:, : plan.passes] < k) for k in (1, TOP)])


def sweep(
    system: Frozen, link: Link, plan: Plan, inputs: np.ndarray, labels: np.ndarray, *, seed: int = 0, title: str = ""
) -> Curve:
    """Top-1 and top-5 accuracy over all the inputs, at each SNR of the plan."""
    sums = np.zeros((2, 2, plan.weights[0].shape[0]))
    for _, found in _scored(system, link, plan, inputs, labels, seed, title):
        sums += np.stack([found.sum(2), np.square(found).sum(2)], axis=1)
    return Curve(*(estimators.accuracy(total, squares, len(labels)) for total, squares in sums))


def scores(
    system: Frozen, link: Link, plan: Plan, inputs: np.ndarray, labels: np.ndarray, *, seed: int = 0, title: str = ""
) -> Scores:
    """What `sweep` averages: each image's chance of a right answer."""
    return np.concatenate([found for _, found in _scored(system, link, plan, inputs, labels, seed, title)], axis=2)


def capacities(link: Link, plan: Plan, symbols: int, images: int, seed: int) -> Float[np.ndarray, "images passes"]:
    """The bits that an ideal code could carry in this many symbols, over the very fades that `sweep` draws."""
    return np.asarray(_capacities(link, symbols, np.arange(images), _Passes.of(plan, seed, plan.passes))).T


@functools.partial(jax.jit, static_argnums=(0, 1))
def _capacities(link: Link, symbols: int, rows: Array, passes: _Passes) -> Array:
    def of_pass(index: Array) -> Array:
        keys, snr_db = passes.draw(rows, index)
        return link.capacity(keys, symbols, snr_db)

    return lax.map(of_pass, jnp.arange(len(passes.tags)))
