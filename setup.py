"""Say why a newer Python is refused, which `requires-python` cannot. Everything else is in pyproject.toml."""

import sys

from setuptools import setup

if sys.version_info >= (3, 15):
    sys.exit(
        "jaxwir needs Python 3.14, because TensorFlow Datasets (through array-record and dm-tree) and onnxruntime "
        "have no build for a later one. `make run` finds or fetches 3.14, and installs jaxwir into .venv."
    )
setup()
