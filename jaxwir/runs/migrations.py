"""What earlier formats stored, as today's format has it. Nothing on disk is changed.

Up to format 4, PyramidNet's units and the reconstruction's stages were stored in stacks, some weights were padded
with zeros, and the optimiser's state was a numbered list.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from jaxwir.config import Settings

if TYPE_CHECKING:
    from jaxwir.runs.checkpoint import Checkpoint
    from jaxwir.runtime.pure import Blueprint
    from jaxwir.training.steps import Stage

_PYRAMID = "jaxwir.nn.backbones:PyramidNet"
_UNIT = {f"{name}_kernel": f"{name}.kernel" for name in ("reduce", "spatial", "expand")}
_UNIT |= {name: f"gate.{name}.kernel" for name in ("squeeze", "excite")}
_UNIT |= {f"{name}_bias": f"gate.{name}.bias" for name in ("squeeze", "excite")}
_ENDS = {"stem": "stem.conv", "stem_norm": "stem.norm", "norm": "head.norm", "head": "head.linear"}
_STAGE = {
    "denoise_in_kernel": "denoisers.{}.convs.0.kernel",
    "denoise_kernel": "denoisers.{}.convs.1.kernel",
    "denoise_out_kernel": "denoisers.{}.convs.2.kernel",
    "residual_in_kernel": "refiners.{}.convs.0.kernel",
    "residual_out_kernel": "refiners.{}.convs.1.kernel",
}

Source = tuple[str, Any]
"""An old array's name, and the index of the wanted part."""


def settings(stored: Settings, version: int) -> Settings:
    if version == 1:
        stored["system"] = "e2e"
    if version < 5:
        if reward := stored.get("reward"):
            reward["name"] = reward["name"].replace("jaxwir.reinforce:", "jaxwir.systems.uav.rewards:")
        for backbone in (stored.get("backbone", {}), *stored.get("backbones", {}).values()):
            if backbone.get("name") == _PYRAMID:
                backbone.pop("pad_to", None)
    return stored


def backbone_fields(stored: Settings) -> Settings:
    """Of a study's `settings.json`."""
    return {f: value for f, value in stored.items() if (f, stored["backbone.name"]) != ("backbone.pad_to", _PYRAMID)}


def _pyramid(prefix: str, arrays: Mapping[str, Any]) -> Iterator[tuple[str, Source]]:
    first = 0
    for stack in (f"{prefix}stacks.{number}." for number in itertools.count()):
        if f"{stack}reduce_kernel" not in arrays:
            break
        count = len(arrays[f"{stack}reduce_kernel"])
        for field, index in itertools.product(
            [n.removeprefix(stack) for n in arrays if n.startswith(stack)], range(count)
        ):
            yield f"{prefix}units.{first + index}.{_UNIT.get(field, field)}", (stack + field, index)
        first += count
    for (old, new), name in itertools.product(_ENDS.items(), arrays):
        if name.startswith(f"{prefix}{old}."):
            yield prefix + new + name.removeprefix(prefix + old), (name, ...)


def _sources(arrays: Mapping[str, Any]) -> dict[str, Source]:
    """Of the weights that were renamed or padded."""
    found: dict[str, Source] = {}
    for name, x in arrays.items():
        owner, _, field = name.rpartition(".")
        if name.endswith("stacks.0.reduce_kernel"):
            found.update(_pyramid(name.removesuffix("stacks.0.reduce_kernel"), arrays))
        elif owner.endswith("reconstructor") and field in _STAGE:
            found.update({f"{owner}.{_STAGE[field].format(index)}": (name, index) for index in range(len(x))})
        elif name.endswith("levels.0.0.conv.kernel"):
            found[name] = name, ...
    return found


def _moved(arrays: Mapping[str, Any], sources: Mapping[str, Source], blueprint: "Blueprint") -> dict[str, Any]:
    found = {name: arrays[name] for name in arrays.keys() - {old for old, _ in sources.values()}}
    for name, (old, index) in sources.items():
        if old in arrays:
            x = arrays[old][index]
            shape = blueprint.shapes.get(name, x.shape)
            found[name] = x[(None,) * (len(shape) - x.ndim)][tuple(map(slice, shape))].copy()
    return found


def _moments(saved: "Checkpoint", names: list[str], stage: "Stage") -> tuple[dict, dict]:
    """From the leaves of Optax's state: each moment is a run of them in the order of `names`, with counters between."""
    leaves = [saved.optimizer[number] for number in sorted(saved.optimizer)]
    if stage.recipe.optimizer == "sgd":
        return dict(zip(names, leaves, strict=False)), {}
    is_muon = stage.recipe.optimizer == "muon"
    muon = [n for n in names if is_muon and n.endswith("kernel") and saved.weights[n].ndim - stage.stacked > 1]
    adam = [name for name in names if name not in muon]
    first = dict(zip(adam, leaves[1:], strict=False)) | dict(zip(muon, leaves[2 * len(adam) + 3 :], strict=False))
    return first, dict(zip(adam, leaves[1 + len(adam) :], strict=False))


def checkpoint(saved: "Checkpoint", blueprint: "Blueprint", stage: "Stage") -> "Checkpoint":
    """The blueprint gives the true widths. The result keeps the number of its format."""
    if saved.format >= 5:
        return saved
    sources, optimizer = _sources(saved.weights), {}
    if saved.optimizer:
        trained = (n for n in blueprint.parameters if n.startswith(tuple(f"{part}." for part in stage.trains)))
        moments = _moments(saved, sorted({sources.get(name, (name,))[0] for name in trained}), stage)
        optimizer = {
            key: _moved(own, sources, blueprint) for key, own in zip(("first", "second"), moments, strict=True)
        }
    return saved._replace(weights=_moved(saved.weights, sources, blueprint), optimizer=optimizer)
