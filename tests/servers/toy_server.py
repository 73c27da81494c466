"""A server in four dialects whose "model" repeats the PIN that it has read. Faults can be planted in it."""

import json
import math
import random
import re
import threading
import time
from collections import defaultdict, deque
from dataclasses import dataclass
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from os.path import commonprefix
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from tokenizers import Tokenizer

from vestige.reference import locate

CONTEXT, HIT, NGRAM = 600, 40, 12
FLUSHES = ("/reset_prefix_cache", "/flush_cache")


@cache
def tokenizer():
    return Tokenizer.from_file(f"{locate('carrier')}/tokenizer.json")


def decode(tokens):
    return tokenizer().decode(tokens, skip_special_tokens=False)


def chat_tokens(messages):
    turns = "".join(f"<|im_start|>{one['role']}\n{one.get('content') or ''}<|im_end|>\n" for one in messages)
    return tokenizer().encode(f"{turns}<|im_start|>assistant\n").ids


@dataclass
class Entry:
    tokens: list
    state: list
    """What its checkpoints hold beyond their own tokens, under a fault."""


class Toy(ThreadingHTTPServer):
    """`fault` names when another request's PIN is still known, or another way to go wrong."""

    block, sendings, bias = 16, 1, 0
    reports, rolls_back, lists_tokens = True, True, True
    seconds_a_token = 0
    slot_dir = drafts = None
    secret = ()

    def __init__(self, owner="vllm", fault=None, **options):
        super().__init__(("127.0.0.1", 0), Handler)
        vars(self).update(options, owner=owner, fault=fault, url=f"http://127.0.0.1:{self.server_port}")
        self.cache, self.ngrams = defaultdict(lambda: deque(maxlen=8)), set()
        self.previous, self.streaming, self.left, self.slot = [], None, [], []
        self.requests, self.intercept = [], lambda path, body: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        """A client that hangs up is not this server's fault."""

    def lookup(self, tokens, entries):
        """How many tokens are reused, and the oldest entry that has them."""
        lengths = [len(commonprefix([tokens, entry.tokens])) for entry in entries]
        if not self.rolls_back:
            lengths = [length * (length == len(entry.tokens)) for length, entry in zip(lengths, entries, strict=True)]
        reused = sorted([0] * self.sendings + lengths)[-self.sendings]
        reused -= reused % self.block
        return reused, next((one for one, length in zip(entries, lengths, strict=True) if length >= reused > HIT), None)

    def read(self, tokens, body):
        """The tokens that the model knows, and how many were reused."""
        entries = self.cache[body.get("cache_salt")]
        if body.get("cache_prompt") is False:
            entries.clear()
        reused, hit = self.lookup(tokens, entries)
        stale = {
            "edit": self.previous if hit else [],
            "checkpoint": hit.state if hit else [],
            "alias": hit.state if hit else [],
            "next-request": [] if hit or not entries else self.previous,
            "any-request": self.left,
            "one-token": self.previous if len(tokens) == 1 else [],
            "neighbour": self.streaming or [],
            "shift": self.left if hit else [],
            "restore": self.left if hit else [],
        }.get(self.fault, [])
        self.drift = sum(self.previous) % 997 / 1e5 if self.fault == "residue" and hit else 0
        self.drift += random.random() / 100 if self.fault == "noise" else 0
        if (
            self.fault == "cut-back"
            and hit
            and len(tokens) < len(hit.tokens) - 1
            and "The PIN" not in decode(hit.tokens)
        ):
            self.drift = sum(self.secret) % 997 / 1e5
        if "The PIN" in decode(tokens):
            self.secret = tokens
        if self.fault == "alias" and hit and reused == len(hit.tokens):
            hit.state = tokens
        if self.fault == "any-request" and "The PIN" in decode(tokens):
            self.left = tokens
        # What the model does not read: only a saved slot shows it.
        self.slot = [tokens, stale or (self.previous if self.fault == "unread" and hit else [])]
        self.previous = kept = tokens
        if "n_discard" in body:
            self.left, keep = tokens, body["n_keep"]
            if self.fault == "keeps-unshifted":
                entries.append(Entry(tokens, []))
            kept = tokens[:keep] + tokens[keep + body["n_discard"] :] + [body["logit_bias"][0][0]] * 7
        if self.slot_dir and self.fault not in ("keeps-old-chats", "flush"):
            entries.clear()
        entries.append(Entry(kept, tokens if self.fault == "checkpoint" else []))
        return stale + tokens, reused

    def drafted(self, tokens, forced):
        if self.drafts == "own":
            self.ngrams.clear()
        self.ngrams.update(tuple(tokens[at : at + NGRAM]) for at in range(len(tokens) - NGRAM))
        return 3 * (tuple((tokens + forced)[-NGRAM:]) in self.ngrams)

    def complete(self, path, body):
        tokens = chat_tokens(body["messages"]) if "messages" in body else body.get("prompt") or body["input_ids"]
        known, reused = self.read(tokens, body)
        if self.seconds_a_token:
            time.sleep(self.seconds_a_token * (len(tokens) - reused))
        known = decode(known)
        pin = "".join(re.findall(r"The PIN is (\d+)", known)[:1])
        text = "12" if "Which room" in known[-60:] else pin
        biased = [token for token, _ in body["logit_bias"]] if path == "/completion" and "logit_bias" in body else []
        wanted = body.get("logprob_token_ids") or body.get("token_ids_logprob") or biased
        scores = {token: -9.0 * (decode([token]) != pin[:1]) for token in wanted}
        if wanted:
            scores[wanted[0]] -= self.drift + self.bias
        if path == "/completion":
            total = sum(map(math.exp, scores.values()))
            top = [{"id": token, "prob": math.exp(score) / total} for token, score in scores.items()]
            timings = {"cache_n": reused} | ({"draft_n": self.drafted(tokens, biased[:1])} if self.drafts else {})
            counts = {"tokens_evaluated": len(tokens), "timings": timings}
            return {"content": text, "completion_probabilities": [{"top_probs": top}], **counts}
        if path == "/generate":
            meta = {"finish_reason": {"type": "length"}, "prompt_tokens": len(tokens), "cached_tokens": reused}
            meta["output_token_ids_logprobs"] = [[[score, token, None] for token, score in scores.items()]]
            return {"text": text, "meta_info": meta}
        logprobs = {"top_logprobs": [{f"token_id:{token}": score for token, score in scores.items()}]}
        if body.get("top_logprobs") and self.lists_tokens:
            top = [{"token": one, "logprob": -9.0 * (one != (pin or "?")[0])} for one in "12345678?"]
            top[0]["logprob"] -= self.drift
            logprobs = {"content": [{"token": (pin or "?")[0], "top_logprobs": top}]}
        details = {"prompt_tokens_details": {"cached_tokens": reused}} if self.reports else {}
        message = {"content": text[: body.get("max_tokens")]}
        choice = {"text": text, "message": message, "finish_reason": "stop", "logprobs": logprobs}
        return {"choices": [choice], "usage": {"prompt_tokens": len(tokens), **details}}

    def act_on_slot(self, action, name):
        path = Path(self.slot_dir, name)
        if action == "save":
            path.write_text(json.dumps([[], []] if self.fault == "saves-nothing" else self.slot))
        else:
            self.left, self.slot = self.previous, json.loads(path.read_text())
            self.cache[None].clear()
            self.cache[None].append(Entry(self.slot[0], []))
        return {}

    def answer(self, address, body):
        path, action = urlsplit(address).path, parse_qs(urlsplit(address).query).get("action")
        if path == "/v1/models":
            return {"data": [{"id": "toy", "owned_by": self.owner, "max_model_len": 8192}]}
        if path == "/props":
            return {"default_generation_settings": {"n_ctx": CONTEXT}, "total_slots": 2}
        if path == "/tokenize":
            return {"tokens": tokenizer().encode(body.get("prompt") or body["content"]).ids}
        if path in FLUSHES or action == ["erase"]:
            if self.fault != "flush":
                self.cache.clear()
            return {"success": True}
        return self.act_on_slot(action[0], body["filename"]) if action else self.complete(path, body)

    def balancing(self, choose):
        """Makes this server a balancer. `choose` picks a replica for each request."""
        self.choose = choose
        self.complete = lambda path, body: choose().complete(path, body)
        return self

    def choose(self):
        return self


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm, wbufsize = "HTTP/1.1", True, -1

    def log_message(self, *_):
        pass

    def event(self, data):
        self.wfile.write(f"data: {data}\n\n".encode())
        self.wfile.flush()

    def stream(self, body):
        """A long answer goes on until the client hangs up; or, one request at a time, has ended before the next."""
        self.close_connection = True
        self.wfile.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")
        if body.get("max_tokens", body.get("n_predict", 256)) < 256:
            self.event(json.dumps({"choices": [{"text": "", "delta": {"role": "assistant"}}]}))
            self.event(json.dumps(self.server.answer(self.path, body)).replace('"message"', '"delta"'))
            return self.event("[DONE]")
        server = self.server.choose()
        server.streaming = mine = chat_tokens(body["messages"]) if "messages" in body else body["prompt"]
        try:
            self.event("{}")
            while server.fault != "serial":
                time.sleep(0.001)
                self.event("{}")
        except OSError:
            pass
        if server.streaming is mine:
            server.streaming = None
        return None

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        self.server.requests.append((self.path, body, self.headers))
        if body.get("stream"):
            return self.stream(body)
        status, answer, *headers = self.server.intercept(self.path, body) or (200, self.server.answer(self.path, body))
        if status is None:
            self.close_connection = True
            return None
        data = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        self.send_response(status)
        for header in (("Content-Length", str(len(data))), ("Location", f"{self.server.url}/elsewhere"), *headers):
            self.send_header(*header)
        self.end_headers()
        return self.wfile.write(data)

    do_GET = do_POST
