"""Finds out what kind of server answers, which model it serves, and whether the tokenizer is its own."""

from pydantic import BaseModel, Field

from vestige.core.renderer import Renderer
from vestige.errors import VestigeError, unknown
from vestige.servers.adapter import Adapter, Count
from vestige.servers.chat import Chat
from vestige.servers.client import Client
from vestige.servers.llama import Llama
from vestige.servers.openai import Vllm
from vestige.servers.sglang import Sglang
from vestige.store.settings import Settings

_BY_OWNER: dict[str, type[Adapter]] = {"llamacpp": Llama, "vllm": Vllm, "sglang": Sglang}
_BY_KIND: dict[str, type[Adapter]] = {Chat.kind: Chat} | {one.kind: one for one in _BY_OWNER.values()}


class _Model(BaseModel):
    id: str
    owned_by: str | None = None
    max_model_len: Count | None = None
    parent: str | None = None
    """Of a LoRA adapter: the model that it adapts."""


class _Models(BaseModel):
    data: list[_Model] = Field(min_length=1)


def _served(client: Client, settings: Settings) -> tuple[_Model, list[_Model]]:
    """The chosen model, and the others that share its weights: its base, and the LoRA adapters of that."""
    named = settings.model if "model" in settings.model_fields_set else None
    models = {}
    try:
        models = {model.id: model for model in client.ask(_Models, "/v1/models").data}
    except VestigeError:
        if not (named and settings.server_kind == "chat"):
            raise
    if named and settings.server_kind == "chat":  # Not every chat endpoint lists its models.
        models.setdefault(named, _Model(id=named))
    if named not in models and f"{named}:latest" in models:  # Ollama's default tag.
        named = f"{named}:latest"
    if named and named not in models:
        raise VestigeError(unknown("served model", named, list(models)[:20]))
    bases = [name for name, model in models.items() if model.parent == name or model.parent not in models]
    if not named and len(bases) != 1:
        raise VestigeError(f"the server has several models. Give --model: {', '.join(list(models)[:20])}")
    chosen = models[named or bases[0]]
    base = chosen.parent or chosen.id
    return chosen, [model for model in models.values() if model is not chosen and base in (model.id, model.parent)]


def connect(client: Client, settings: Settings, renderer: Renderer, sample: str) -> Adapter:
    """`sample` is text that the server must tokenise as `renderer` does."""
    model, family = _served(client, settings)
    kind = _BY_KIND.get(settings.server_kind) or _BY_OWNER.get(model.owned_by or "", Chat)
    adapter = kind(client, model.id, settings.request_fields, renderer)
    adapter.context = next(filter(None, (adapter.context, *(one.max_model_len for one in (model, *family)))), None)
    adapter.base = model.parent if any(one.id == model.parent for one in family) and model.parent else model.id
    adapter.family = [one.id for one in family]
    adapter.require_free_fields()
    if isinstance(adapter, Chat):
        adapter.engine = _BY_OWNER.get(model.owned_by or "", Chat).engine
        adapter.negotiate()
    if adapter.engine == Vllm.engine:
        # Each data-parallel rank has a cache of its own, and vLLM lets a request choose one.
        client.headers["X-data-parallel-rank"] = "0"
    if adapter.takes_tokens and adapter.tokenize(sample) != renderer.tokenizer.encode(sample, add_special_tokens=False):
        raise VestigeError(f"the server has another tokenizer than the one given. It serves {model.id!r}")
    return adapter
