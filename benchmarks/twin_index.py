"""The usual PyTorch script that embeds a folder: a DataLoader, the model, and an array on disk.

python -m benchmarks.twin_index FOLDER WEIGHTS.npz SIZE OUT.npz
"""

import os
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from benchmarks.mec_twin import Twin

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Folder(torch.utils.data.Dataset):
    def __init__(self, root: str, size: int) -> None:
        self.files, self.size = sorted(str(path) for path in Path(root).rglob("*") if path.is_file()), size

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> np.ndarray:
        image = ImageOps.exif_transpose(Image.open(self.files[index])).convert("RGB")
        return np.array(ImageOps.fit(image, (self.size, self.size), Image.Resampling.BICUBIC))


@torch.inference_mode()
def main(root: str, weights: str, size: str, out: str) -> None:
    twin, images = Twin(np.load(weights)).to(DEVICE, torch.bfloat16).eval(), Folder(root, int(size))
    batches = torch.utils.data.DataLoader(images, 128, num_workers=os.cpu_count() or 1)
    vectors = torch.cat([twin.embed(pixels.to(DEVICE)).float().cpu() for pixels in batches])
    np.savez(out, paths=images.files, vectors=vectors.numpy())


if __name__ == "__main__":
    main(*sys.argv[1:])
