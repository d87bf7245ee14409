"""Several processes that run one command. All compute; the first alone writes, and decides what depends on a clock."""

import contextlib
import itertools
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax._src import distributed
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding
from jaxtyping import PyTree

from jaxwir.errors import JaxwirError, blamed_on
from jaxwir.io import progress

_SILENCE_S = 30  # after which a process counts as lost, and the others stop
_PATIENCE_MS = 7 * 86_400_000  # for a process that is busy but alive
_turns = itertools.count()


def connect() -> None:
    """Join the other processes, if JAXWIR_COORDINATOR says that there are any. Only `auto` asks the cluster."""
    coordinator = os.environ.get("JAXWIR_COORDINATOR")
    if not coordinator or jax.distributed.is_initialized():
        return
    options: dict[str, Any] = {}
    if coordinator != "auto":
        count, index = (os.environ.get(name, "") for name in ("JAXWIR_PROCESSES", "JAXWIR_PROCESS_ID"))
        if not (count.isdecimal() and index.isdecimal() and int(index) < int(count)):
            raise JaxwirError("JAXWIR_COORDINATOR=HOST:PORT needs JAXWIR_PROCESSES, and a JAXWIR_PROCESS_ID below it")
        options = {"coordinator_address": coordinator, "num_processes": int(count), "process_id": int(index)}
        # Left to itself, JAX would ask the cluster anyway, and listen on every interface.
        options |= {"cluster_detection_method": "deactivate", "coordinator_bind_address": coordinator}
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow the signal that ends a job
    with blamed_on(f"joining JAXWIR_COORDINATOR={coordinator}"):
        jax.distributed.initialize(heartbeat_timeout_seconds=_SILENCE_S, **options)
    if jax.default_backend() == "cpu":  # collectives between processes hang in programs that come from the cache
        jax.config.update("jax_enable_compilation_cache", False)
    progress.quiet = not is_first()


def several() -> bool:
    return jax.distributed.is_initialized() and jax.process_count() > 1


def is_first() -> bool:
    return not several() or jax.process_index() == 0


def lead[Value](action: Callable[[], Value]) -> Value:
    """Do something on the first process. All wait for it, and get its result, which must be JSON, or its error."""
    if not several():
        return action()
    store: Any = distributed.global_state.client  # the coordinator's; unlike a broadcast, it needs no compiling
    key = f"jaxwir/lead/{next(_turns)}"
    if is_first():
        try:
            message = json.dumps({"value": action()})
        except (JaxwirError, OSError) as error:
            message = json.dumps({"error": str(error)})
        store.key_value_set(key, message)
    outcome = json.loads(store.blocking_key_value_get(key, _PATIENCE_MS))
    store.wait_at_barrier("jaxwir/lead", _PATIENCE_MS)  # the store ends with the first process, so all must have read
    if is_first():
        store.key_value_delete(key)
    if "error" in outcome:
        raise JaxwirError(outcome["error"])
    return outcome["value"]


def agree[Value](value: Value) -> Value:
    """The first process's value."""
    return lead(lambda: value)


@contextlib.contextmanager
def led(context: contextlib.AbstractContextManager) -> Iterator[None]:
    """Have the first process enter a context, such as a lock, for all."""
    with contextlib.ExitStack() as stack:
        lead(lambda: stack.enter_context(context))
        yield


def put(tree: PyTree, sharding: NamedSharding) -> Any:
    """`jax.device_put` of values that every process holds, without sending them around to compare them."""
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)

    def one(value: Any) -> jax.Array:
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(one(jax.random.key_data(value)))
        whole = np.asarray(value)
        return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)

    return jax.tree.map(one, tree)


def gather(array: jax.Array) -> np.ndarray:
    """The whole of an array, on every process."""
    return np.asarray(array if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True))
