"""A model as a pure function of a flat dictionary of arrays.

That dictionary is what is traced, differentiated, donated and saved.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend import core
from jaxtyping import Array

from jaxwir.errors import JaxwirError

Weights = dict[str, Array]


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """All of a model but its arrays. Called with weights, it gives the model. `jit` can key on its hash."""

    graph: nnx.GraphDef
    tree: Any
    names: tuple[str, ...]
    parameters: frozenset[str]
    random_keys: frozenset[str]
    shapes: Mapping[str, tuple[int, ...]] = dataclasses.field(compare=False)

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.graph, self.tree, self.names))

    def __hash__(self) -> int:
        """Found once, since every call through `jit` asks, and a graph is slow to hash."""
        return self._hash

    def __call__(self, weights: Mapping[str, Any]) -> Any:
        leaves = [jax.random.wrap_key_data(weights[n]) if n in self.random_keys else weights[n] for n in self.names]
        return nnx.merge(self.graph, jax.tree.unflatten(self.tree, leaves))


def split(model: nnx.Module) -> tuple[Blueprint, Weights]:
    """Take a model apart. Weights are named by their path, such as `encoder.gdn.beta_root`."""
    graph, state = nnx.split(model)
    entries = [(".".join(map(str, path)), entry) for path, entry in nnx.to_flat_state(state)]
    weights = {name: jax.tree.leaves(entry)[0] for name, entry in entries}
    parameters = frozenset(name for name, entry in entries if isinstance(entry, nnx.Param))
    keys = frozenset(name for name, leaf in weights.items() if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key))
    shapes = {name: leaf.shape for name, leaf in weights.items()}
    blueprint = Blueprint(graph, jax.tree.structure(state), tuple(weights), parameters, keys, shapes)
    return blueprint, {name: jax.random.key_data(leaf) if name in keys else leaf for name, leaf in weights.items()}


def outline(build: Callable[[], nnx.Module]) -> tuple[Blueprint, Weights]:
    """The blueprint of `build()` and its weights' shapes, with nothing computed or compiled."""
    blueprints = []

    def weights() -> Weights:
        blueprint, weights = split(build())
        blueprints.append(blueprint)
        return weights

    shapes = jax.eval_shape(weights)
    return blueprints[0], shapes


def equations(jaxpr: core.Jaxpr, repeats: int = 1) -> Iterator[tuple[Any, int]]:
    """Every operation of a traced function, with the number of times that enclosing scans run it."""
    for equation in jaxpr.eqns:
        yield equation, repeats
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner, repeats * equation.params.get("length", 1))


def expect(what: str, result: Any, shape: tuple[int, ...], kind: type = jnp.floating) -> None:
    """Require that a user's part gave an array of this shape and kind."""
    found = getattr(result, "shape", None)
    if found != shape or not jnp.issubdtype(result.dtype, kind):
        got = f"{result.dtype}{list(found)}" if found is not None else type(result).__name__
        raise JaxwirError(f"{what} must return a {kind.__name__} array of shape {list(shape)}, but gave {got}")


def initialise(build: Callable[[], nnx.Module]) -> Weights:
    """A model's first weights. Eager draws share their compiled code, where one program would compile each."""
    return jax.device_get(split(build())[1])
