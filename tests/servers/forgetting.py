"""An application that tags its chats and forgets them, on a vLLM server with the plug-in."""

import json
import random
from contextlib import contextmanager

import httpx
import tiny
from engines import vllm
from transformers import LlamaConfig

KEY = "a-test-key"
ON = {"VLLM_PLUGINS": "vestige_forget", "VESTIGE_CACHE_DIGEST": "1"}


def text(seed, count):
    return random.Random(seed).choices(range(40, 120), k=count)


def attention_only(folder):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = LlamaConfig(vocab_size=len(tiny.bundled_tokenizer()), max_position_embeddings=4096, **sizes)
    tiny.saved(tiny.remembering(config), folder / "llama")
    return folder / "llama"


class Application(httpx.Client):
    def body(self, session, prompt, count):
        body = {"model": "served", "prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
        return body | {"logprobs": 5, "return_token_ids": True, "session_id": session}

    def ask(self, session, prompt, count=4):
        """The tokens that were reused, the answer's tokens, and their scores."""
        answer = self.post("/v1/completions", json=self.body(session, prompt, count)).raise_for_status().json()
        reused, (choice,) = (answer["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0), answer["choices"]
        return reused, choice["token_ids"], choice["logprobs"]["top_logprobs"]

    @contextmanager
    def streaming(self, session, prompt, count):
        """The events after the first."""
        with self.stream(
            "POST", "/v1/completions", json=self.body(session, prompt, count) | {"stream": True}
        ) as answer:
            events = (json.loads(line[5:])["choices"][0] for line in answer.iter_lines() if line.startswith("data: {"))
            next(events)
            yield events

    def chat(self, session, opening, seed):
        """Two turns and an edit, which leaves a branch behind."""
        first = opening + text(seed, 150)
        second = first + self.ask(session, first)[1] + text(seed + 0.5, 140)
        self.ask(session, second)
        self.ask(session, second[:-100] + text(seed + 0.25, 9))

    def forget(self, session):
        return self.post("/v1/forget", json={"session_id": session}).raise_for_status().json()

    def digest(self):
        return self.get("/v1/cache_digest").raise_for_status().json()

    def blocks(self):
        return set(self.digest()["blocks"])


@contextmanager
def application(folder, *flags, **options):
    with vllm(folder, "--enable-prompt-tokens-details", "--api-key", KEY, *flags, **ON | options) as url:
        headers = {"Authorization": f"Bearer {KEY}"}
        with Application(base_url=url, headers=headers, trust_env=False, timeout=300) as client:
            client.folder = folder
            yield client
