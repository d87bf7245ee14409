"""e2e away from the paper's size: other shapes, batches, images, SNR lists and amounts of data, and a plug-in."""

from collections.abc import Mapping
from typing import Any

from benchmarks import e2e, peer, plugin
from benchmarks.timing import Cases, Options

_BASE = {"backbone.depth": 6, "backbone.base": 27, "backbone.widen": 70, "cut": 5, "symbols": 48}
_PLUGIN = {"backbone.name": "benchmarks.plugin:convnet", "cut": 3}


class _PluginBench(e2e.Bench):
    def _twin(self, weights: Mapping[str, Any]) -> Any:
        return plugin.Twin(weights)


def cases(options: Options) -> Cases:
    def bench(changes: Mapping[str, int]) -> e2e.Bench:
        return e2e.Bench(options, _BASE | dict(changes))

    own = _PluginBench(options, _PLUGIN)
    if options.size == "tiny":
        return {"breadth_infer_plugin": lambda: own.infer(4)}
    base, large = bench({}), bench({"data.image_size": 64})
    wide, deep = bench({"backbone.base": 100}), bench({"backbone.depth": 21, "backbone.base": 9, "backbone.widen": 30})
    return {
        "breadth_infer_batch1": lambda: base.infer(1, calls=200),
        "breadth_infer_1024": lambda: base.infer(1024),
        "breadth_infer_tenfold": lambda: base.infer(10_240),
        "breadth_infer_wide": lambda: wide.infer(256),
        "breadth_infer_deep": lambda: deep.infer(1024),
        "breadth_infer_64px": lambda: large.infer(256),
        "breadth_infer_224px": lambda: bench({"data.image_size": 224}).infer(16),
        "breadth_infer_plugin": lambda: own.infer(1024),
        "breadth_train_batch2": lambda: base.train(2, 30),
        "breadth_train_1024": lambda: base.train(1024, 1),
        "breadth_train_wide": lambda: wide.train(24, 2),
        "breadth_train_64px": lambda: large.train(24, 2),
        "breadth_train_plugin": lambda: own.train(96, 8),
        "breadth_sweep_1snr": lambda: base.sweep(peer.sweep_encoding_once, 256, snrs=1),
        "breadth_sweep_1000snrs": lambda: base.sweep(peer.sweep_encoding_once, 8, snrs=1000),
    }
