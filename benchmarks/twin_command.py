"""The usual PyTorch scripts behind `jaxwir predict` and `jaxwir sweep`. They are eager, since they run only once.

python -m benchmarks.twin_command WEIGHTS.npz SIZES_AS_JSON IMAGE_OR_DATA.npz
"""

import json
import sys

import numpy as np
from PIL import Image

from benchmarks import peer
from benchmarks.twin import Twin, rayleigh


def main(weights: str, sizes: str, inputs: str) -> None:
    model = peer.Inference(Twin(**json.loads(sizes)).load(dict(np.load(weights))), peer.Form(False, True, 32))
    if inputs.endswith(".npz"):
        data = np.load(inputs)
        print(peer.sweep_encoding_once(model, data["x_test"], data["y_test"], np.arange(26.0), 10))
    else:
        symbols = model("transmit", np.array(Image.open(inputs).convert("RGB").resize((32, 32)))[None])
        print(model("receive", rayleigh(symbols, symbols.new_full((1,), 20))).softmax(1).topk(5))


if __name__ == "__main__":
    main(*sys.argv[1:])
