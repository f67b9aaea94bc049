"""Check an adapter when a request names it, and give it an id that no other adapter has had.

vLLM keeps weights and cached prefixes by `lora_int_id`, and leaves it to callers to keep ids apart.
"""

from __future__ import annotations

import copy
import itertools
import uuid
import weakref
from typing import Any

from vllm_hijack.core.errors import UnsupportedError
from vllm_hijack.core.facts import facts_of
from vllm_hijack.runtime import adapter_files
from vllm_hijack.runtime.adapter_files import Adapter

_IDS: weakref.WeakKeyDictionary[Any, Ids] = weakref.WeakKeyDictionary()


class Ids:
    """One engine's adapters. The first to ask for an id gets it, and a later one gets a spare."""

    def __init__(self) -> None:
        self._spare = itertools.count(2**24)
        self._given: dict[tuple[int, Any], int] = {}
        #: For each id in use, the id that was asked for.
        self.asked: dict[int, int] = {}
        #: By the id and path asked for, the latest id given and its count of added tokens.
        self.latest: dict[tuple[int, str], tuple[int, int]] = {}

    def give(self, asked: int, adapter: Adapter) -> int:
        if (own := self._given.get((asked, adapter.identity))) is None:
            own = asked
            while own < 1 or own in self.asked:  # to vLLM, 0 is the base model
                own = next(self._spare)
            self._given[asked, adapter.identity] = self._given[own, adapter.identity] = own
            self.asked[own] = asked
        return own


def ids_of(engine: Any) -> Ids:
    if engine not in _IDS:
        _IDS[engine] = Ids()
    return _IDS[engine]


def admit(engine: Any, request: Any) -> tuple[Any, int]:
    """The request under its adapter's own id, and how many tokens that adapter adds."""
    from vllm_hijack.runtime import adapter_fit

    ids, manager = ids_of(engine), _manager_of(engine)
    key = request.lora_int_id, str(request.lora_path)
    try:
        adapter = adapter_files.read(request.lora_path)
    except UnsupportedError:
        # What is loaded goes on working once its folder is removed, or while it is rewritten.
        if not (manager and key in ids.latest and ids.latest[key][0] in manager.list_adapters()):
            raise
    else:
        if manager:
            adapter_fit.names_in(manager, adapter)
        else:
            adapter_fit.check_limits(adapter, engine.lora_config)
        ids.latest[key] = ids.give(request.lora_int_id, adapter), adapter.added_tokens
    own, added = ids.latest[key]
    if own != request.lora_int_id:
        request = copy.copy(request)
        request.lora_int_id = own
        ids.latest[own, key[1]] = own, added  # from 0.6.4, each of `n` samples arrives again
    return request, added


def loaded_as(engine: Any, asked: int) -> list[int]:
    """The ids under which the workers hold what callers know by this one, oldest first."""
    given = [own for own, theirs in ids_of(engine).asked.items() if theirs == asked]
    if given in ([], [asked]):
        return [asked]
    loaded = engine.model_executor.list_loras()
    return [own for own in given if own in loaded] or given[-1:]


def _manager_of(engine: Any) -> Any:
    """vLLM's manager of adapters, if a worker runs in this process."""
    worker = getattr(engine.model_executor, "driver_worker", None)
    runner = getattr(getattr(worker, "worker", worker), "model_runner", None)  # Ray wraps it
    return getattr(runner, "lora_manager", None)


async def try_out(serving: Any, name: str, path: str) -> None:
    """Have the engine generate a token with the adapter, since the server can't see the model."""
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    if facts_of(serving.model_config).limits is None:  # a server put together by hand
        return
    request = LoRARequest(name, serving.lora_id_counter.value + 1, path)
    prompt, params = {"prompt_token_ids": [0]}, SamplingParams(temperature=0, max_tokens=1)
    engine, request_id = serving.engine_client, f"adapter-{uuid.uuid4().hex}"
    async for _ in engine.generate(prompt, params, request_id, lora_request=request):
        pass
