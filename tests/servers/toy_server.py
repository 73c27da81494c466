"""A server in four dialects whose "model" repeats the PIN that it has read. Faults can be planted in it."""

import json
import math
import random
import re
import threading
import time
from collections import defaultdict
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tokenizers import Tokenizer

from vestige.reference import locate

CONTEXT = 400


@cache
def tokenizer():
    return Tokenizer.from_file(f"{locate('carrier')}/tokenizer.json")


def decode(tokens):
    return tokenizer().decode(tokens, skip_special_tokens=False)


def shared(first, second):
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


class Toy(ThreadingHTTPServer):
    """`fault` names when the previous request's PIN is still known, or another way to go wrong."""

    def __init__(self, owner="vllm", fault=None, block=16):
        super().__init__(("127.0.0.1", 0), Handler)
        self.owner, self.fault, self.block, self.bias = owner, fault, block, 0
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.cache, self.previous, self.streaming, self.shifted = defaultdict(list), [], None, []
        self.requests, self.intercept = [], lambda path, body: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        """A client that hangs up is not this server's fault."""

    def read(self, tokens, body):
        """The text that the model knows, and how many tokens were reused."""
        entries = self.cache[body.get("cache_salt")]
        if body.get("cache_prompt") is False:
            entries.clear()
        reused = max((shared(tokens, entry) for entry in entries[-8:]), default=0)
        reused -= reused % self.block
        stale = {
            "edit": self.previous if reused > 40 else [],
            "next-request": self.previous if entries and reused < 40 else [],
            "one-token": self.previous if len(tokens) == 1 else [],
            "neighbour": self.streaming or [],
            "shift": self.shifted if reused > 40 else [],
        }.get(self.fault, [])
        self.drift = sum(self.previous) % 997 / 1e5 if self.fault == "residue" and reused > 40 else 0
        self.drift += random.random() / 100 if self.fault == "noise" else 0
        self.previous = tokens
        if "n_discard" in body:
            self.shifted, keep = tokens, body["n_keep"]
            if self.fault == "keeps-unshifted":
                entries.append(tokens)
            tokens = tokens[:keep] + tokens[keep + body["n_discard"] :] + [body["logit_bias"][0][0]] * 7
        entries.append(tokens)
        return decode(stale) + decode(self.previous), reused

    def complete(self, path, body):
        if "messages" in body:
            turns = "".join(f"<|im_start|>user\n{one['content']}<|im_end|>\n" for one in body["messages"])
            tokens = tokenizer().encode(turns).ids
        else:
            tokens = body.get("prompt") or body["input_ids"]
        known, reused = self.read(tokens, body)
        pin = "".join(re.findall(r"The PIN is (\d+)", known)[:1])
        text = "12" if "Which room" in known[-60:] else pin
        biased = [token for token, _ in body.get("logit_bias", [])]
        wanted = body.get("logprob_token_ids") or body.get("token_ids_logprob") or biased
        scores = {token: -9.0 * (decode([token]) != pin[:1]) for token in wanted}
        if wanted:
            scores[wanted[0]] -= self.drift + self.bias
        usage = {"prompt_tokens": len(tokens), "prompt_tokens_details": {"cached_tokens": reused}}
        if self.fault == "silent":
            del usage["prompt_tokens_details"]
        if path == "/completion":
            total = sum(map(math.exp, scores.values()))
            top = [{"id": token, "prob": math.exp(score) / total} for token, score in scores.items()]
            counts = {"tokens_evaluated": len(tokens), "timings": {"cache_n": reused}}
            return {"content": text, "completion_probabilities": [{"top_probs": top}], **counts}
        if path == "/generate":
            meta = {
                "finish_reason": {"type": "length"},
                "prompt_tokens": len(tokens),
                "cached_tokens": reused,
            }
            meta["output_token_ids_logprobs"] = [[[score, token, None] for token, score in scores.items()]]
            return {"text": text, "meta_info": meta}
        logprobs = {"top_logprobs": [{f"token_id:{token}": score for token, score in scores.items()}]}
        choice = {"text": text, "message": {"content": text}, "finish_reason": "stop", "logprobs": logprobs}
        return {"choices": [choice], "usage": usage}

    def answer(self, path, body):
        if path == "/v1/models":
            return {"data": [{"id": "toy", "owned_by": self.owner, "max_model_len": 4096}]}
        if path == "/props":
            return {"default_generation_settings": {"n_ctx": CONTEXT}, "total_slots": 2}
        if path == "/tokenize":
            return {"tokens": tokenizer().encode(body.get("prompt") or body["content"]).ids}
        if path in ("/reset_prefix_cache", "/flush_cache") or path.endswith("action=erase"):
            if self.fault != "flush":
                self.cache.clear()
            return {"success": True}
        return self.complete(path, body)


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def stream(self, body):
        """Goes on until the client hangs up; or, one request at a time, has ended before the next is read."""
        self.server.streaming = mine = body["prompt"]
        self.close_connection = True
        self.wfile.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\ndata: {}\n\n")
        try:
            while self.server.fault != "serial":
                time.sleep(0.001)
                self.wfile.write(b"data: {}\n\n")
        except OSError:
            if self.server.streaming is mine:
                self.server.streaming = None

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        self.server.requests.append((self.path, body, self.headers.get("Authorization")))
        if body.get("stream"):
            return self.stream(body)
        status, answer = self.server.intercept(self.path, body) or (200, self.server.answer(self.path, body))
        if status is None:
            self.close_connection = True
            return None
        data = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Location", f"{self.server.url}/elsewhere")
        self.end_headers()
        return self.wfile.write(data)

    do_GET = do_POST
