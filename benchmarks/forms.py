"""Which forms of the peer enter a race."""

import numpy as np
import torch

from benchmarks.peer import Form, Inference
from benchmarks.timing import seconds
from jaxwir.runtime import devices


def for_inference(twin: torch.nn.Module, method: str, inputs: np.ndarray, size: str, compiled: int) -> list[Form]:
    """The fastest eager form for a method on these inputs, and then so many of the fastest, compiled; the best last."""
    most = {"cpu": (8, 16, 32, 64), "accelerator": (1024,), "tiny": (4,)}[size]
    batches = sorted({min(batch, len(inputs)) for batch in most})
    inputs = inputs[: batches[-1]]

    def warm_s(form: Form) -> float:
        model = Inference(twin, form)
        return min(seconds(lambda: model(method, inputs).cpu()) for _ in range(3))

    forms = [Form(False, True, batch) for batch in batches] + [Form(False, False, batches[0])] * (size == "cpu")
    ranked = sorted(forms, key=warm_s) if forms[1:] else forms
    return [ranked[0], *(form._replace(compiled=True) for form in ranked[: compiled * (size != "tiny")][::-1])]


def for_training(batch: int, size: str) -> list[Form]:
    """Eager and compiled, in the precision that jaxwir takes on this hardware."""
    bfloat16 = devices.compute_dtype("auto") != np.float32
    return [Form(compiled, bfloat16, batch) for compiled in ((False,) if size == "tiny" else (False, True))]
