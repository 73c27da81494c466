"""`mock_engine` behind the protocols of llama-server, vLLM, SGLang and OpenAI."""

import json
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import numpy as np
from mock_engine import Engine
from toy_server import chat_tokens, decode, tokenizer

LORAS = ["mock", "legal", "medical"]


def listed(logprobs, count):
    best = np.argpartition(-logprobs, count)[:count] if count else []
    return [(int(token), float(logprobs[token])) for token in best]


def llama_answer(body, prompt, reused, steps, is_last):
    tops = [[{"id": one, "logprob": score} for one, score in listed(row, body.get("n_probs"))] for _, row in steps]
    tokens = [token for token, _ in steps]
    entries = [{"id": token, "top_logprobs": top} for token, top in zip(tokens, tops, strict=True) if top]
    counts = {"tokens_evaluated": len(prompt), "timings": {"cache_n": reused}, "id_slot": 1}
    return {"content": decode(tokens), "tokens": tokens, "completion_probabilities": entries, **counts}


def openai_answer(body, prompt, reused, steps, is_last):
    text = decode([token for token, _ in steps])
    choice = {"text": text, "delta" if body.get("stream") else "message": {"content": text}}
    if count := body.get("top_logprobs"):
        tops = ([{"token": decode([one]), "logprob": score} for one, score in listed(row, count)] for _, row in steps)
        pairs = zip(steps, tops, strict=True)
        choice["logprobs"] = {"content": [{"token": decode([step[0]]), "top_logprobs": top} for step, top in pairs]}
    elif count := body.get("logprobs"):
        tops = [{f"token_id:{one}": score for one, score in listed(row, count)} for _, row in steps]
        choice["logprobs"] = {"tokens": [f"token_id:{token}" for token, _ in steps], "top_logprobs": tops}
    usage = {"prompt_tokens": len(prompt), "prompt_tokens_details": {"cached_tokens": reused}}
    return {"choices": [choice | {"finish_reason": "eos" if is_last else None}], "usage": usage}


def sglang_answer(body, prompt, reused, steps, is_last):
    tops = [[[score, one, None] for one, score in listed(row, body.get("top_logprobs_num"))] for _, row in steps]
    meta = {"finish_reason": {"type": "length"} if is_last else None, "prompt_tokens": len(prompt)}
    meta |= {"output_token_logprobs": [[0.0, token, None] for token, _ in steps], "output_top_logprobs": tops}
    return {"text": decode([token for token, _ in steps]), "meta_info": meta | {"cached_tokens": reused}}


class Mock(ThreadingHTTPServer):
    request_queue_size = 32
    reports = lists_tokens = takes_salt = True
    forgets = False
    context = 8192

    def __init__(self, owner, engine, **options):
        super().__init__(("127.0.0.1", 0), Handler)
        vars(self).update(options, owner=owner, engine=engine, url=f"http://127.0.0.1:{self.server_port}")
        self.requests, self.intercept = [], lambda path, body: None

    def handle_error(self, request, client_address):
        """A client that hangs up is not this server's fault."""

    def answer(self, path, query, body):
        if path == "/v1/models":
            parents = [None] if self.owner == "llamacpp" else [None, "mock", "mock"]
            cards = ({"id": name, "parent": parent} for name, parent in zip(LORAS, parents, strict=False))
            return {"data": [card | {"owned_by": self.owner, "max_model_len": self.context} for card in cards]}
        if path == "/props":
            return {"default_generation_settings": {"n_ctx": self.context}, "total_slots": 2}
        if path == "/lora-adapters":
            return [{"id": 0, "scale": 0.0}, {"id": 1, "scale": 0.0}]
        if path == "/tokenize":
            return {"tokens": tokenizer().encode(body.get("prompt") or body["content"]).ids}
        if path == "/v1/cache_digest":
            return {"blocks": self.engine.block_digests()}
        if path == "/v1/forget" and self.forgets:
            self.engine.forget(body["session_id"])
            return {"result": "forgotten"}
        if path.startswith("/slots/"):
            self.engine.act_on_slot(query["action"][0], body.get("filename"))
        elif path in ("/reset_prefix_cache", "/flush_cache"):
            self.engine.flush()
        return {}

    def events(self, path, body):
        """One for each token of a stream, or else the whole answer."""
        prompt = chat_tokens(body["messages"]) if "messages" in body else body.get("prompt") or body["input_ids"]
        count = body.get("n_predict") or body.get("max_tokens") or body["sampling_params"]["max_new_tokens"]
        lora = LORAS.index(body.get("lora_path") or body.get("model", "mock"))
        lora += sum(one["id"] + 1 for one in body.get("lora", ()) if one["scale"])
        salt = body.get("cache_salt") if self.takes_salt else None
        use_cache = self.owner != "llamacpp" or body.get("cache_prompt", True)
        write = {"/completion": llama_answer, "/generate": sglang_answer}.get(path, openai_answer)
        if not self.lists_tokens:
            body = {key: value for key, value in body.items() if "probs" not in key}
        # Long answers take a while, so that they overlap, and can be dropped half way.
        pause = 0.0005 * (count > 8)
        with closing(
            self.engine.generate(prompt, count, salt, lora, use_cache, pause, body.get("session_id"))
        ) as tokens:
            reused, steps = next(tokens), []
            reused = reused if self.reports else None
            for step in tokens:
                steps.append(step)
                if body.get("stream"):
                    yield write(body, prompt, reused, steps if path == "/generate" else [step], len(steps) == count)
        if not body.get("stream"):
            yield write(body, prompt, reused, steps, True)


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm, wbufsize = "HTTP/1.1", True, -1

    def log_message(self, *_):
        pass

    def reply(self, status, answer):
        data = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        address, server = urlsplit(self.path), self.server
        server.requests.append((self.path, body))
        if intercepted := server.intercept(address.path, body):
            return self.reply(*intercepted)
        if not address.path.endswith(("/completion", "/completions", "/generate")):
            return self.reply(200, server.answer(address.path, parse_qs(address.query), body))
        with closing(server.events(address.path, body)) as events:
            if not body.get("stream"):
                return self.reply(200, next(events))
            self.close_connection = True
            self.wfile.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")
            for event in events:
                self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
                self.wfile.flush()
        return None

    do_GET = do_POST


@contextmanager
def serving(owner="vllm", fault=None, noise=0.0, block=16, capacity=12_000, **options):
    with Mock(owner, Engine(fault, noise, block, capacity), **options) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
