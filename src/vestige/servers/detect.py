"""Finds out what kind of server answers, which model it serves, and whether the tokenizer is its own."""

from pydantic import BaseModel, Field

from vestige.errors import VestigeError, unknown
from vestige.items.prompts import Prompter
from vestige.servers.adapter import Adapter, Count
from vestige.servers.client import Client
from vestige.servers.llama import Llama
from vestige.servers.openai import Chat, Vllm
from vestige.servers.sglang import Sglang
from vestige.study.study import Study

_BY_OWNER: dict[str, type[Adapter]] = {"llamacpp": Llama, "vllm": Vllm, "sglang": Sglang}
_BY_KIND: dict[str, type[Adapter]] = {Chat.kind: Chat} | {one.kind: one for one in _BY_OWNER.values()}


class _Model(BaseModel):
    id: str
    owned_by: str | None = None
    max_model_len: Count | None = None


class _Models(BaseModel):
    data: list[_Model] = Field(min_length=1)


def _served(client: Client, study: Study) -> _Model:
    named = study.model if "model" in study.model_fields_set else None
    if named and study.server_kind == "chat":  # Not every chat endpoint lists its models.
        return _Model(id=named)
    models = {model.id: model for model in client.ask(_Models, "/v1/models").data}
    if named and named not in models:
        raise VestigeError(unknown("served model", named, list(models)[:20]))
    if not named and len(models) > 1:
        raise VestigeError(f"the server has several models. Give --model: {', '.join(list(models)[:20])}")
    return models[named or next(iter(models))]


def connect(client: Client, study: Study, prompter: Prompter, sample: str) -> Adapter:
    """`sample` is text that the server must tokenise as `prompter` does."""
    model = _served(client, study)
    kind = _BY_KIND.get(study.server_kind) or _BY_OWNER.get(model.owned_by or "", Chat)
    adapter = kind(client, model.id, study.request_fields, prompter)
    adapter.context = adapter.context or model.max_model_len
    adapter.require_free_fields()
    if adapter.takes_tokens and adapter.tokenize(sample) != prompter.tokenizer.encode(sample, add_special_tokens=False):
        raise VestigeError(f"the server has another tokenizer than the one given. It serves {model.id!r}")
    return adapter
