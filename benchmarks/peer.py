"""The PyTorch side of each benchmark, in every form that might be its fastest."""

import copy
import ctypes
import functools
import platform
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.twin import rayleigh

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.backends.cudnn.benchmark = True
torch.set_float32_matmul_precision("high" if DEVICE.type == "cuda" else "highest")

if platform.libc_ver()[0] == "glibc":
    # Keep freed memory, as tcmalloc would. Otherwise PyTorch waits for fresh pages for each large tensor.
    M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
    ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, -1)


class Form(NamedTuple):
    """One way to run the twin. All of them are channels-last."""

    compiled: bool
    bfloat16: bool
    batch: int

    def __str__(self) -> str:
        mode, precision = "compiled" if self.compiled else "eager", "bfloat16" if self.bfloat16 else "float32"
        return f"PyTorch {mode}, {precision}, batch {self.batch}"

    def configure(self, *, freezing: bool) -> None:
        """Dynamo reads this while it traces. An eager script is spared its import."""
        if self.compiled:
            import torch._dynamo
            import torch._inductor.config

            torch._dynamo.config.recompile_limit, torch._inductor.config.freezing = 64, freezing

    def wrap(self, function: Callable, *, frozen: bool) -> Callable:
        if not self.compiled:
            return function
        # Freezing folds the norms and packs the weights; CUDA graphs remove the cost of launches.
        options: dict[str, Any] = {"freezing": frozen, "triton.cudagraphs": DEVICE.type == "cuda"}
        return torch.compile(function, dynamic=False, options=options)


class Inference:
    """The twin in inference mode, on NumPy inputs of any length."""

    def __init__(self, twin: torch.nn.Module, form: Form) -> None:
        self.form = form
        self._twin = copy.deepcopy(twin).to(DEVICE, torch.bfloat16 if form.bfloat16 else torch.float32).eval()
        self._compiled: dict[str, Callable] = {}

    @torch.inference_mode()
    def __call__(self, method: str, inputs: Tensor | np.ndarray) -> Tensor:
        if method not in self._compiled:
            self.form.configure(freezing=True)
            self._compiled[method] = self.form.wrap(getattr(self._twin, method), frozen=True)
        batches = torch.as_tensor(inputs, device=DEVICE).split(self.form.batch)
        return torch.cat([self._compiled[method](batch).to(torch.float32, copy=True) for batch in batches])


def _hits(logits: Tensor, labels: Tensor) -> Tensor:
    """Top-1 and top-5 outcomes, shaped (2, images)."""
    found = logits.topk(5).indices == labels[:, None]
    return torch.stack([found[:, 0], found.any(1)]).float()


def sweep_loop(model: Inference, images: np.ndarray, labels: np.ndarray, snr_db: np.ndarray, draws: int) -> np.ndarray:
    """The usual script: the whole model for each SNR and each draw."""
    pixels, targets, curve = torch.as_tensor(images, device=DEVICE), torch.as_tensor(labels, device=DEVICE), []
    for level in np.repeat(snr_db, draws):
        received = rayleigh(model("transmit", pixels), torch.full((len(images),), level, device=DEVICE))
        curve.append(_hits(model("receive", received), targets).mean(1))
    return torch.stack(curve).reshape(len(snr_db), draws, 2).mean(1).cpu().numpy()


def sweep_encoding_once(
    model: Inference, images: np.ndarray, labels: np.ndarray, snr_db: np.ndarray, draws: int
) -> np.ndarray:
    """The device half once, then all SNRs and draws as one long batch."""
    passes = len(snr_db) * draws
    levels = torch.as_tensor(np.repeat(snr_db, draws * len(images)), dtype=torch.float32, device=DEVICE)
    logits = model("receive", rayleigh(model("transmit", images).repeat(passes, 1), levels))
    hits = _hits(logits, torch.as_tensor(labels, device=DEVICE).repeat(passes))
    return hits.reshape(2, len(snr_db), -1).mean(2).T.cpu().numpy()


_SGD = functools.partial(torch.optim.SGD, lr=0.025, momentum=0.9, weight_decay=5e-4, nesterov=True, fused=True)


def training(
    twin: torch.nn.Module, form: Form, images: np.ndarray, labels: np.ndarray, steps: int, optimise: Callable = _SGD
) -> Callable[[], float]:
    """A function that takes `steps`, by default of e2e's first stage. The peer is spared shuffling and augmentation."""
    form.configure(freezing=False)
    model = copy.deepcopy(twin).to(DEVICE).train()
    forward = form.wrap(model, frozen=False)
    optimizer = optimise(model.parameters())
    pixels, targets = (torch.as_tensor(array[: form.batch], device=DEVICE) for array in (images, labels))

    def advance() -> float:
        for _ in range(steps):
            optimizer.zero_grad()
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=form.bfloat16):
                loss = functional.cross_entropy(forward(pixels), targets.long())
            loss.backward()
            optimizer.step()
        return loss.item()

    return advance
