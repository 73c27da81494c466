"""All that depends on vLLM's internals: the set-ups that fit, and hooks in the engine core and its workers.

The scheduler's block pool is watched, and never changed but to evict. Workers run calls in the order in which they
were sent, so a block is zeroed after the steps that wrote it, and before the step that it is next given to.
"""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from importlib.metadata import version
from typing import Any

import torch

from vestige_vllm import tags
from vestige_vllm.ledger import Key, Ledger
from vestige_vllm.memory import CacheMemory

VERSIONS = ("0.32", "0.33", "0.34", "0.35", "0.36")
_METHOD = "vestige_forget_call"
_MOST_ENTRIES = 2_000_000
_MOST_DIGESTED_BYTES = 2**31


def add_engine_method() -> None:
    """The API server reaches an engine core only by calling one of its methods by name."""
    if ".".join((found := version("vllm")).split(".")[:2]) not in VERSIONS:
        raise RuntimeError(f"vestige_forget fits vLLM {VERSIONS[0]} to {VERSIONS[-1]}, and this is {found}")
    from vllm.v1.engine.core import EngineCore

    setattr(EngineCore, _METHOD, _dispatch)


def _dispatch(engine: Any, action: str, arguments: list[Any]) -> Any:
    if action == "start" and not hasattr(engine, "vestige_forget"):  # Each API server process asks.
        engine.vestige_forget = EngineHooks(engine)
    return getattr(engine.vestige_forget, action)(*arguments)


def _refuse(reasons: dict[str, object]) -> None:
    if found := [reason for reason, holds in reasons.items() if holds]:
        raise RuntimeError(f"vestige_forget cannot run on this server: {'; '.join(found)}")


async def _add_tagged_request(stock: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    from vllm.exceptions import VLLMValidationError

    try:
        options["session_id"] = await tags.session_id(options.get("session_id"))
    except tags.BadTagError as error:
        raise VLLMValidationError(str(error)) from None
    return await stock(*arguments, **options)


class Engines:
    """In the API server: every data-parallel engine core behind it."""

    def __init__(self, engine_client: Any) -> None:
        from vllm import envs

        self._client, parallel = engine_client.engine_core, engine_client.vllm_config.parallel_config
        _refuse(
            {
                "other data-parallel ranks have API servers of their own, and it cannot reach their caches": (
                    parallel.data_parallel_external_lb or parallel.data_parallel_hybrid_lb
                ),
                "VLLM_ENABLE_RESPONSES_API_STORE keeps conversations outside the cache": (
                    envs.VLLM_ENABLE_RESPONSES_API_STORE
                ),
            }
        )
        _hook(engine_client, "add_request", _add_tagged_request)

    async def call(self, action: str, *arguments: object) -> list[Any]:
        """A method of `EngineHooks`, on each of them."""
        client = self._client
        calls = (client._call_utility_async(_METHOD, action, arguments, engine=one) for one in client.core_engines)
        return await asyncio.gather(*calls)


def _require_fitting(engine: Any) -> None:
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    config, manager = engine.vllm_config, engine.scheduler.kv_cache_manager
    speculative, events = config.speculative_config, config.kv_events_config
    depth = getattr(config.scheduler_config, "async_scheduling_depth", 2)  # Not a setting in 0.32.
    _refuse(
        {
            "a KV connector or offload tier keeps copies that it cannot reach": config.kv_transfer_config,
            "an encoder cache connector keeps copies that it cannot reach": config.ec_transfer_config,
            "KV cache events send token ids to other services": events and events.enable_kv_cache_events,
            "routed experts are kept outside the cache": config.aux_output_config.enabled,
            "suffix decoding keeps answers outside the cache": speculative and speculative.method == "suffix",
            "ReplaySSM keeps state outside the cache": config.cache_config.use_replayssm,
            "some blocks are kept in a pool of their own, as by HiSparse": any(
                one.block_pool is not manager.block_pool for one in manager.coordinator.single_type_managers
            ),
            "hits within a block copy the rest of that block to another request, and --prefix-match-unit or "
            "decode context parallelism on a hybrid turns them on": (manager.coordinator.enable_partial_hash_hits),
            "with speculative decoding, pipeline stages or --async-scheduling-depth over 2 may copy state after a "
            "request has ended": speculative and (config.parallel_config.pipeline_parallel_size > 1 or depth > 2),
            "this executor may run calls out of order; use mp, or Ray with VLLM_USE_RAY_V2_EXECUTOR_BACKEND=1": (
                not isinstance(engine.model_executor, MultiprocExecutor | UniProcExecutor)
            ),
        }
    )


def _hook(owner: object, name: str, around: Callable[..., Any]) -> None:
    """`around` is called in the method's place, with the method first."""
    stock = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **options: around(stock, *arguments, **options))


class EngineHooks:
    """In an engine core. Its public methods run between steps, on the scheduler's thread."""

    def __init__(self, engine: Any) -> None:
        _require_fitting(engine)
        self._engine, self._scheduler, self._executor = engine, engine.scheduler, engine.model_executor
        self._pool = self._scheduler.kv_cache_manager.block_pool
        self._ledger = Ledger(_MOST_ENTRIES + 2 * len(self._pool.blocks))
        self._allocating_for: Any = None
        self._to_zero: list[int] = []
        self._failure = ""
        _hook(self._scheduler, "add_request", self._add_request)
        _hook(self._scheduler, "schedule", self._schedule)
        _hook(self._scheduler.kv_cache_manager, "allocate_slots", self._allocate_slots)
        _hook(self._pool, "get_new_blocks", self._get_new_blocks)
        _hook(self._pool, "touch", self._touch)

    def start(self, gives_digests: bool) -> None:
        """Fails if a worker's cache does not divide into blocks as expected."""
        is_large = max(self._executor.collective_rpc(_cache_bytes)) > _MOST_DIGESTED_BYTES
        _refuse({"digests need a cache of at most 2 GiB; set --kv-cache-memory-bytes": gives_digests and is_large})

    def _add_request(self, stock: Callable[..., None], request: Any) -> None:
        if request.session_id:
            self._ledger.count_request(self._ledger.key(request.session_id), has_media=bool(request.mm_features))
        stock(request)

    def _allocate_slots(self, stock: Callable[..., Any], request: Any, *arguments: Any, **options: Any) -> Any:
        self._allocating_for = request
        try:
            return stock(request, *arguments, **options)
        finally:
            self._allocating_for = None

    def _get_new_blocks(self, stock: Callable[[int], list[Any]], count: int) -> list[Any]:
        blocks = stock(count)
        if self._allocating_for is None:
            self._failure = "vLLM handed out blocks for no known request"
        elif ids := [block.block_id for block in blocks]:
            # A request overwrites only part of a block. What it left could not be zeroed while it holds the block.
            self._to_zero += ids
            self._ledger.reassign(self._ledger.key(self._allocating_for.session_id), ids)
        return blocks

    def _touch(self, stock: Callable[[Iterable[Any]], None], blocks: list[Any]) -> None:
        stock(blocks)
        if self._allocating_for is not None:
            hits = [block.block_id for block in blocks if not block.is_null]
            self._ledger.share(self._ledger.key(self._allocating_for.session_id), hits)

    def _schedule(self, stock: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if self._ledger.is_full and not self._executor.is_sleeping:
            self._make_room()
        output = stock(*arguments, **options)
        if self._to_zero:
            blocks, self._to_zero = self._to_zero, []
            self._executor.collective_rpc(_zero, args=(blocks,), non_block=True).add_done_callback(self._note_failure)
        return output

    def _note_failure(self, call: Future[Any]) -> None:
        if error := call.exception():
            self._failure = f"a worker failed to zero blocks: {error}"

    def _make_room(self) -> None:
        running = {self._ledger.key(request.session_id) for request in self._scheduler.requests.values()}
        while self._ledger.is_full and (key := self._ledger.oldest(running)):
            if (blocks := self._evict(key)) is None:
                return
            self._to_zero += blocks
            self._ledger.drop(key)

    def _evict(self, key: Key) -> list[int] | None:
        """The conversation's private blocks, which can no longer be hit. None while vLLM still holds any of them."""
        ids = self._ledger.private_blocks(key)
        blocks = [self._pool.blocks[block] for block in ids]
        if any(block.ref_cnt for block in blocks):
            return None
        self._pool.evict_blocks(set(ids))
        # Freed with no hash, they are handed out before any block that is still cached.
        self._pool.touch(blocks)
        self._pool.free_blocks(blocks)
        return ids

    def _abort(self, session_id: str) -> int:
        from vllm.v1.request import RequestStatus

        own = [name for name, request in self._scheduler.requests.items() if request.session_id == session_id]
        aborted = self._scheduler.finish_requests(own, RequestStatus.FINISHED_ABORTED)
        self._engine._send_abort_outputs(aborted)
        return len(aborted)

    def forget(self, session_id: str) -> dict[str, Any]:
        """This engine's part of a receipt. If it is `pending`, the blocks are not zeroed yet: call again."""
        key = self._ledger.key(session_id)
        part = {"known": self._ledger.knows(key), "media": self._ledger.had_media(key), "pending": False}
        counts = {"aborted_requests": self._abort(session_id)}
        if self._executor.is_sleeping or (blocks := self._evict(key)) is None:
            return part | counts | {"pending": True}
        # Padding in a batch is written to the null block, and may be computed from stale inputs.
        workers = self._executor.collective_rpc(_zero_and_wait, args=([*blocks, self._pool.null_block.block_id],))
        if self._engine.scheduler.kv_cache_manager.block_pool is not self._pool or self._to_zero:
            self._failure = "vLLM has scheduled requests past the plug-in"
        if self._failure:
            raise RuntimeError(f"{self._failure}, so nothing can be forgotten until the server is restarted")
        counts |= {"zeroed_blocks": len(blocks), **self._ledger.forget(key)._asdict()}
        return part | counts | {"requests": self._ledger.requests(key), "workers": len(workers)}

    def digests(self) -> list[tuple[str, list[str]]]:
        """For each worker, of its whole cache and of each block."""
        if self._executor.is_sleeping:
            raise RuntimeError("the engine is asleep")
        return list(self._executor.collective_rpc(_digests))


# The rest runs in each worker.


def _memory(worker: Any) -> CacheMemory:
    runner = worker.model_runner
    addresses = [layer.data_ptr() for layer in runner.kv_caches]
    if getattr(runner, "vestige_addresses", None) != addresses:
        layout = runner.cache_config.get_resolved_kv_cache_layout()
        reason = f"the KV cache layout {layout.name} splits blocks by head; set VLLM_KV_CACHE_LAYOUT=LBHNC"
        _refuse({reason: not layout.is_block_compact})
        blocks = runner.kv_cache_config.num_blocks
        runner.vestige_memory = CacheMemory(runner.kv_caches, blocks, interleaved=layout.is_block_outermost)
        runner.vestige_addresses = addresses
    memory: CacheMemory = runner.vestige_memory
    return memory


def _cache_bytes(worker: Any) -> int:
    return _memory(worker).size


def _zero(worker: Any, blocks: list[int]) -> None:
    _memory(worker).zero(blocks)


def _zero_workspace() -> None:
    """Some prefill kernels write recurrent state to this scratch memory on its way into the cache."""
    from vllm.v1.worker import workspace

    if workspace.is_workspace_manager_initialized():
        manager = workspace.current_workspace_manager()
        for scratch in manager._current_workspaces:
            if scratch is not None:
                scratch.zero_()
        # A kernel that left data there for its next call is told that it is gone.
        manager._retained = [None] * len(manager._current_workspaces)


@torch.inference_mode()
def _zero_and_wait(worker: Any, blocks: list[int]) -> None:
    _zero(worker, blocks)
    _zero_workspace()
    worker.synchronize_device()


def _digests(worker: Any) -> tuple[str, list[str]]:
    return _memory(worker).digest(), _memory(worker).block_digests()
