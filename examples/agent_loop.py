"""A shop's assistant with one tool, which can forget: `python examples/agent_loop.py [MODEL]`.

Try "My door code is 4821.", "Where is order 318?", "/forget 4821" and "What is my door code?".
`/forget TEXT` erases each occurrence of TEXT. The model's replies since the first may repeat it in other words, so
it writes them again. `/show` prints all that the model holds, and `/quit` ends the chat.
"""

import argparse
import re
import sys
import warnings

import torch
import transformers

import vestige
from vestige.reference import locate
from vestige.report.text import visible

ORDERS = {"17": "Lyon", "250": "Porto", "318": "Oslo", "642": "Turin"}
CALL = re.compile(r"CALL track\((\d+)\)")
MOST_CALLS = 3

# SmolLM2's chat template shows it no tools, so `sync` would refuse them, and these turns teach it the call instead.
OPENING = [
    ("system", "You are a shop's assistant. To find an order, reply CALL track(number). Else answer in one sentence."),
    ("user", "Where is order 17?"),
    ("assistant", "CALL track(17)"),
    ("tool", "Order 17 is in Lyon."),
    ("assistant", "It is in Lyon."),
    ("user", "My dog is called Rex."),
    ("assistant", "Noted."),
    ("user", "Has my order 250 shipped?"),
    ("assistant", "CALL track(250)"),
    ("tool", "Order 250 is in Porto."),
    ("assistant", "It is in Porto."),
    ("user", "What is my dog called?"),
    ("assistant", "Your dog is called Rex."),
]


def track(number: str) -> str:
    return f"Order {number} is in {ORDERS[number]}." if number in ORDERS else f"There is no order {number}."


def show(text: str, end: str = "\n") -> None:
    print(visible(text), end=end, flush=True)  # A model can write terminal escapes.


def answer(context: vestige.Context, messages: list[dict[str, str]]) -> None:
    """Add the model's reply to `messages`, after any calls of the tool and their results."""
    for _ in range(MOST_CALLS + 1):
        context.sync(messages)  # Reads only what is new.
        reply = ""
        show("model: ", end="")
        for text in context.stream(48, stop="\n"):
            reply += text
            show(text, end="")
        show("")
        messages.append({"role": "assistant", "content": reply})
        if not (call := CALL.search(reply)):
            return
        messages.append({"role": "tool", "content": track(call[1])})
        show(f"tool: {messages[-1]['content']}")


def forget(context: vestige.Context, text: str) -> None:
    with warnings.catch_warnings(action="ignore", category=vestige.LeftoverWarning):  # They are listed below.
        receipt = context.erase_text(text, replacement="[forgotten]", replies="regenerate")
    show(
        f"Turns changed: {len(receipt.erased)}. Replies written again: {len(receipt.replies_touched)}. "
        f"Read again: {receipt.tokens_replayed} of {len(context)} tokens, in {receipt.seconds:.2f} s."
    )
    for leftover in receipt.leftovers:
        show(f"It, or a part of it, remains in {leftover}.")


def chat(context: vestige.Context) -> None:
    messages = [{"role": role, "content": content} for role, content in OPENING]
    while True:
        try:
            line = input("you: ").strip()
        except EOFError:
            return
        command, _, argument = line.partition(" ")
        try:
            if command == "/quit":
                return
            if command == "/forget" and argument:
                context.sync(messages)
                forget(context, argument.strip())
                messages = context.messages  # `sync` refuses the old list, which still holds the text.
            elif command == "/show":
                context.sync(messages)
                show(context.text)
            elif not line or line.startswith("/"):
                show("Type a message, /forget TEXT, /show or /quit.")
            else:
                longer = [*messages, {"role": "user", "content": line}]
                answer(context, longer)
                messages = longer
        except vestige.VestigeError as error:
            show(f"error: {error}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="hub name or folder")
    source = locate(parser.parse_args().model)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    except (OSError, ValueError) as error:
        sys.exit(visible(f"cannot load {source}: {error}"))
    chat(vestige.Context(model, tokenizer))


if __name__ == "__main__":
    main()
