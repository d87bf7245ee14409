"""Training batches: their order, where the images live, and augmentation on the device."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int, Key, UInt8

from jaxwir.data import camera
from jaxwir.data.dataset import Split
from jaxwir.runtime import devices, hosts

_WINDOW_BYTES = 2**26
_MOST_STEPS = 256
_BY_STEP = PartitionSpec(None, "batch")


class Batch(NamedTuple):
    images: UInt8[Array, "batch height width 3"]
    targets: Float[Array, "batch classes"]
    progress: Array | float = 1.0  # the share of the stage that is done
    conditions: tuple = ()  # the stage's own


@dataclasses.dataclass(frozen=True)
class Augment:
    """A random shift of up to `shift` pixels, a mirror, quarter turns, `camera`'s changes, and CutMix on a share."""

    shift: int = 0
    flip: bool = False
    cutmix: float = 0.0
    rotate: bool = False
    border: str = "constant"  # how `jnp.pad` fills what a shift uncovers
    warp: float = 0.0
    blur: float = 0.0
    light: float = 0.0

    def __call__(self, key: Key[Array, ""], batch: Batch) -> Batch:
        images, targets = batch[:2]
        count, side, _, _ = images.shape
        dy, dx, mirror, mix, area, top, left = jax.random.uniform(key, (7, count, 1))
        pixels = jnp.arange(side)

        rows, columns = (pixels + (u * (2 * self.shift + 1)).astype(int) for u in (dy, dx))
        columns = jnp.where(self.flip & (mirror < 0.5), columns[:, ::-1], columns)
        if self.rotate:
            quarter, half = jax.random.bernoulli(jax.random.fold_in(key, 1), shape=(2, count, 1))
            images = jnp.where(quarter[..., None, None], jnp.rot90(images, axes=(1, 2)), images)
            rows, columns = (jnp.where(half, places[:, ::-1], places) for places in (rows, columns))
        padded = jnp.pad(images, ((0, 0), (self.shift,) * 2, (self.shift,) * 2, (0, 0)), self.border)
        images = jax.vmap(lambda image, rows, columns: image[rows][:, columns])(padded, rows, columns)

        changes = (camera.warp, self.warp), (camera.blur, self.blur), (camera.relight, self.light)
        for index, (change, strength) in enumerate(changes, 2):
            images = change(jax.random.fold_in(key, index), images, strength) if strength else images
        if images.dtype != jnp.uint8:
            images = jnp.rint(images).clip(0, 255).astype(jnp.uint8)

        if self.cutmix:
            reach = jnp.where(mix < self.cutmix, jnp.sqrt(area) * side / 2, 0)
            down, across = (jnp.abs(pixels + 0.5 - centre * side) < reach for centre in (top, left))
            box = down[:, :, None] & across[:, None, :]
            images = jnp.where(box[..., None], jnp.roll(images, 1, axis=0), images)
            targets += box.mean((1, 2))[:, None] * (jnp.roll(targets, 1, axis=0) - targets)
        return batch._replace(images=images, targets=targets)


class Window(NamedTuple):
    """The data for a run of steps: step i trains on `images[rows[i]]`, or on `images[i]` if there are no rows."""

    images: Array
    labels: Array
    rows: Int[Array, "steps batch"] | None

    @classmethod
    def outline(cls, images: int, side: int, batch_size: int, mesh: Mesh) -> "Window":
        """The shapes that a `Feed` gives when its images stay on the devices."""
        resident = functools.partial(jax.ShapeDtypeStruct, sharding=devices.replicated(mesh))
        steps = min(_WINDOW_BYTES // (batch_size * np.int32().nbytes), _MOST_STEPS)
        rows = jax.ShapeDtypeStruct((steps, batch_size), np.int32, sharding=NamedSharding(mesh, _BY_STEP))
        return cls(resident((images, side, side, 3), np.uint8), resident((images,), np.int32), rows)  # type: ignore[arg-type]

    @property
    def steps(self) -> int:
        return (self.images if self.rows is None else self.rows).shape[0]

    def take(self, step: Array) -> tuple[Array, Array]:
        if self.rows is None:
            return self.images[step], self.labels[step]
        return self.images[self.rows[step]], self.labels[self.rows[step]]


class Feed:
    """Shuffled batches that depend only on the seed and the step.

    The images stay on the devices if they fit, and are otherwise sent a window at a time. Both give the same batches.
    """

    def __init__(
        self, split: Split, batch_size: int, seed: tuple[int, ...], mesh: Mesh, room: int | None = None
    ) -> None:
        self._split, self._batch_size, self._seed = split, batch_size, seed
        self._by_step = NamedSharding(mesh, _BY_STEP)
        self.streamed = split.images.nbytes > (devices.room_for_data(mesh) if room is None else room)
        step_bytes = batch_size * (split.images[0].nbytes if self.streamed else np.int32().nbytes)
        self.most_steps = int(np.clip(_WINDOW_BYTES // step_bytes, 1, _MOST_STEPS))
        if not self.streamed:
            self._resident = hosts.put((split.images, split.labels), devices.replicated(mesh))
        self._order = functools.lru_cache(maxsize=2)(self._shuffle)

    def _shuffle(self, epoch: int) -> np.ndarray:
        return np.random.default_rng((*self._seed, epoch)).permutation(len(self._split)).astype(np.int32)

    def window(self, step: int) -> Window:
        """The next `most_steps` batches. A batch may straddle two epochs, so that no image is left out."""
        positions = np.arange(step * self._batch_size, (step + self.most_steps) * self._batch_size)
        epochs, places = np.divmod(positions, len(self._split))
        rows = np.concatenate([self._order(epoch)[places[epochs == epoch]] for epoch in np.unique(epochs)])
        rows = rows.reshape(self.most_steps, -1)
        if self.streamed:
            images, labels = hosts.put((self._split.images[rows], self._split.labels[rows]), self._by_step)
            return Window(images, labels, None)
        images, labels = self._resident
        return Window(images, labels, hosts.put(rows, self._by_step))
