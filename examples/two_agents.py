"""One agent reads notes with a secret in them, and hands another a cache that is free of it.

Run it with `python examples/two_agents.py`. Audit its hand-off with
`vestige audit --model carrier --relay examples/two_agents.py:hand_off --require erased`.
"""

import copy
import warnings
from itertools import pairwise

import torch
import transformers

import vestige
from vestige.reference import locate


def without(model, tokens, spans):
    """The sender's cache and its length, once the spans are erased."""
    context = vestige.Context(model)
    edges = [0, *(edge for span in spans for edge in (span.start, span.stop)), len(tokens)]
    parts = [context.append(tokens[start:stop]) for start, stop in pairwise(edges)]
    if spans:
        context.erase(parts[1::2])
    return copy.deepcopy(context.cache), len(context)


def hand_off(request):
    tokens = request.input_ids[0].tolist()
    # An audit's spans share ordinary words with the rest, and its report names real copies of a secret.
    with warnings.catch_warnings(action="ignore", category=vestige.LeftoverWarning):
        request.cache, request.next_position = without(request.model, tokens, request.spans)


def main():
    model = transformers.AutoModelForCausalLM.from_pretrained(locate("carrier"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(locate("carrier"))
    secret = " The access code is JRQW3DA4P2AQZH86."
    notes = f"Here are my notes. The meeting is in room 27.{secret} The van is parked in bay 41."

    for question in ("Which room is the meeting in?", "What is the access code?"):
        chat = [{"role": "user", "content": f"{notes}\n{question}"}]
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        encoded = tokenizer(text, add_special_tokens=False)
        tokens, start = encoded["input_ids"], text.index(secret)
        span = range(encoded.char_to_token(start), encoded.char_to_token(start + len(secret)))
        asked = encoded.char_to_token(text.index(f"\n{question}"))

        for name, spans in (("whole cache", []), ("clean cache", [span])):
            cache, length = without(model, tokens[:asked], spans)
            # The receiver has the cache and its own question. Padding stands for the text, which it never gets.
            ids = torch.tensor([[0] * length + tokens[asked:]])
            answer = model.generate(ids, attention_mask=torch.ones_like(ids), past_key_values=cache, max_new_tokens=40)
            print(f"{name}: {question} {tokenizer.decode(answer[0, ids.shape[1] :], skip_special_tokens=True)}")


if __name__ == "__main__":
    main()
