"""A chat that can forget: `python examples/chat_forget.py [MODEL]`.

Your messages are numbered. `/forget N` erases message N and every later reply, since those may repeat it;
`/forget` alone erases your last message. `/show` prints all that the model holds, and `/quit` ends the chat.
"""

import argparse
import sys

import transformers

import vestige
from vestige.reference import locate
from vestige.report.text import visible


def forget(context: vestige.Context, messages: dict[str, vestige.Handle], number: str) -> str:
    number = number or next(reversed(messages), "")
    if number not in messages:
        return f"No such message. You can forget: {', '.join(messages) or 'nothing'}."
    receipt = context.erase(messages.pop(number))
    return (
        f"Forgot message {number}. Replies dropped: {len(receipt.replies_touched)}. "
        f"Tokens read again: {receipt.tokens_replayed}, in {receipt.seconds:.2f} s."
    )


def chat(context: vestige.Context) -> None:
    messages: dict[str, vestige.Handle] = {}
    count = 0
    while True:
        try:
            line = input(f"[{count + 1}] you: ").strip()
        except EOFError:
            return
        command, _, argument = line.partition(" ")
        try:
            if command == "/quit":
                return
            if command == "/forget":
                answer = forget(context, messages, argument.strip())
            elif command == "/show":
                answer = context.text
            elif not line or line.startswith("/"):
                answer = "Type a message, /forget [N], /show or /quit."
            else:
                message = context.append(line, role="user", private=True)
                count += 1
                messages[str(count)] = message
                answer = f"model: {context.generate(64).text}"
        except vestige.VestigeError as error:
            answer = f"error: {error}"
        # A model can write terminal escapes.
        print(visible(answer))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="reference", help="a bundled model, a hub name or a folder")
    source = locate(parser.parse_args().model)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(source)
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    except (OSError, ValueError) as error:
        sys.exit(visible(f"cannot load {source}: {error}"))
    chat(vestige.Context(model, tokenizer))


if __name__ == "__main__":
    main()
