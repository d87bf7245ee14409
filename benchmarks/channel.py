"""The channel cases: noise, fading, estimation and equalising, beside Sionna."""

import functools
from collections.abc import Callable

import jax
import numpy as np
import torch

from benchmarks import channel_twin as twin
from benchmarks import peer
from benchmarks.timing import Cases, Options, Result, Work, race
from jaxwir import channels
from jaxwir.evaluation import sweep
from jaxwir.runtime import devices

SYMBOLS, PILOTS, SNR_DB = 128, 8, 10.0
SIZES = {"cpu": ((10_000, 10), (64, 200)), "accelerator": ((100_000, 10), (512, 200)), "tiny": ((8, 1),)}
"""Images in a call, and calls in a round: a test set, and a training batch."""


def _ours(link: channels.Link, z: np.ndarray, calls: int) -> Work:
    """As in a sweep: each image has its own key and SNR."""
    mesh = devices.mesh_for(len(z))
    inputs = jax.device_put((np.arange(len(z)), z, np.full(len(z), SNR_DB, np.float32)), devices.batched(mesh))
    send = jax.jit(lambda tag, rows, z, snr_db: link(sweep.noise_keys(np.uint32(0), rows, tag), z, snr_db))

    def work() -> jax.Array:
        for tag in range(calls):
            received = send(tag, *inputs)
        return received.block_until_ready()

    return work


def _theirs(channel: Callable, z: np.ndarray, calls: int) -> Work:
    symbols, variance = (torch.tensor(x, device=peer.DEVICE) for x in (z, 10 ** (-SNR_DB / 10)))

    @torch.inference_mode()
    def work() -> torch.Tensor:
        for _ in range(calls):
            received = channel(symbols, variance)
        received[0, 0].item()  # waits for a GPU
        return received

    return work


def _race(name: str, images: int, calls: int, size: str) -> Result:
    pilots, mmse = PILOTS * name.endswith("pilots"), ("equalizer", "mmse")
    link = channels.Link(getattr(channels, name.split("_")[0]), (mmse, ("pilots", pilots)) if pilots else (mmse,))
    multipath = functools.partial(twin.multipath, SYMBOLS - pilots, pilots)
    forms = {"Sionna": multipath(own_estimator=False) if name.startswith("ofdm") else getattr(twin, name)()}
    if size != "tiny":
        forms["Sionna, compiled"] = torch.compile(forms["Sionna"], dynamic=False)
    if pilots and images < 1000:  # it solves a system for each image, which takes too long on a whole test set
        forms["Sionna's estimator"] = multipath(own_estimator=True)
    z = np.exp(2j * np.pi * np.random.default_rng(0).random((images, SYMBOLS - pilots))).astype(np.complex64)
    ours, peers = _ours(link, z, calls), {form: _theirs(one, z, calls) for form, one in forms.items()}
    received = {"ours": np.asarray(ours()), **{form: work().cpu().numpy() for form, work in peers.items()}}
    errors = {side: float(np.mean(np.abs(x - z) ** 2)) for side, x in received.items()}
    return race(ours, peers, 1 if size == "tiny" else 5, calls=calls, mean_square=errors)


def cases(options: Options) -> Cases:
    return {
        f"channel_{name}_{images}": functools.partial(_race, name, images, calls, options.size)
        for name in ("awgn", "rayleigh", "ofdm", "ofdm_pilots")
        for images, calls in SIZES[options.size]
    }
