"""jaxwir's own Flask app and WSGI server, with PyTorch doing the embedding, classifying and searching.

python -m benchmarks.twin_server INDEX --batched --compiled --threads=1 --search=faiss
"""

import argparse
import contextlib
import copy
import gc
import signal
from typing import Any

import faiss
import numpy as np
import torch
import torch._inductor.config
from torch.nn import functional

import jaxwir
from benchmarks import mec_twin
from benchmarks.peer import DEVICE, Form
from jaxwir.serving import app, batching, service
from jaxwir.serving.listener import Listener
from jaxwir.serving.store import Store


class Nearest:
    def __init__(self, vectors: np.ndarray, library: str) -> None:
        self._rows, self._flat = functional.normalize(torch.tensor(vectors, device=DEVICE)), None
        if library == "faiss":
            self._flat = faiss.IndexFlatIP(vectors.shape[1])
            self._flat.add(self._rows.cpu().numpy())

    @torch.inference_mode()
    def search(self, queries: np.ndarray, k: int) -> tuple[np.ndarray, ...]:
        units = functional.normalize(torch.as_tensor(queries, dtype=torch.float32))
        if self._flat:
            return self._flat.search(units.numpy(), k)
        return tuple(part.cpu().numpy() for part in (units.to(DEVICE) @ self._rows.T).topk(k))


class TwinService(service.Service):
    def __init__(self, twin: mec_twin.Twin, args: argparse.Namespace, *rest: Any) -> None:
        self._twin, self._args = twin.to(DEVICE, torch.bfloat16).eval(), args
        super().__init__(*rest)
        if not args.batched:  # as Flask is usually used: each request runs the model, on a thread
            self._batchers = dict.fromkeys((1, 3), lambda sent: batching.in_thread(self._answer, [sent])[0])  # type: ignore[arg-type]

    def _compile(self, size: int) -> service.Programs:
        twin, side, threads = self._twin, self.halves.image_size, self._args.threads
        forward = Form(self._args.compiled and (self._args.batched or size == 1), True, size).wrap(
            twin.embed, frozen=True
        )

        @torch.inference_mode()
        def embed(pixels: np.ndarray) -> np.ndarray:
            faiss.omp_set_num_threads(threads)  # these settings belong to the calling thread
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)
            return forward(torch.as_tensor(pixels, device=DEVICE)).float().cpu().numpy()

        @torch.inference_mode()
        def classify(values: np.ndarray) -> Any:
            chances = twin.classify(torch.as_tensor(values, device=DEVICE)).float().softmax(1)
            return [part.cpu().numpy() for part in chances.topk(min(service.TOP, chances.shape[1]))]

        classify(embed(np.zeros((size, side, side, 3), np.uint8)))
        return service.Programs(embed, classify)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("index")
    parser.add_argument("--batched", action="store_true")
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--search", choices=("torch", "faiss"), default="torch")
    args = parser.parse_args()

    torch._inductor.config.freezing = True
    index = copy.copy(jaxwir.open_index(args.index))
    with contextlib.closing(Store(args.index)) as store, store.snapshot() as (_, rows):
        vectors, run = np.stack([np.frombuffer(row[2], "<f4") for row in rows]), store.about()["run"]
    index.nearest = Nearest(vectors, args.search)  # type: ignore[assignment]
    answers = TwinService(mec_twin.Twin(jaxwir.open_run(run).weights()), args, index.halves, index, 10)
    listener = Listener("127.0.0.1", 0)
    listener.start(app.create(answers, lambda _: None, ""))
    gc.freeze()
    print(f"serving at {listener.url}", flush=True)
    signal.pause()


if __name__ == "__main__":
    main()
