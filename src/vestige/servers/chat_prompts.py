"""A play's prompts as messages, for a server that applies its own template."""

import re
from dataclasses import replace

from vestige.core import conversation as marks
from vestige.core.conversation import Conversation, Message, map_strings, strings_in
from vestige.servers.adapter import Prompt
from vestige.servers.prompts import Prompts, Removed

_ECHO = re.compile(f"{marks.SECRET_START}[^{marks.SECRET_STOP}]*{marks.SECRET_STOP}")


def _turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _prefixed(message: Message, text: str) -> Message:
    content = message.get("content") or ""
    return message | {
        "content": text + content if isinstance(content, str) else [{"type": "text", "text": text}, *content]
    }


def _is_marked(message: Message) -> bool:
    return bool(message.get(marks.WHOLE)) or any(marks.SPAN_START in text for text in strings_in(message))


class ChatPrompts(Prompts):
    """The opening and the question are turns of their own: a hybrid's server keeps its state where a turn ends."""

    def _text(self, tokens: list[int]) -> str:
        return str(self.renderer.tokenizer.decode(tokens))

    def _rendered(self, conversation: Conversation) -> Prompt:
        plain = Conversation.of(conversation.openai_messages(), conversation.tools)
        return Prompt(self.renderer.render([plain])[0].ids, plain)

    def _item(self) -> Conversation:
        """Its turns before the question, with the padding in the first span."""
        conversation = self.passage.conversation or Conversation(())
        *messages, last = conversation.messages
        if said := last["content"].partition(marks.QUESTION)[0]:
            messages += [_turn("user", said), _turn("assistant", "Noted.")]
        if padding := self._text(self.padding):
            at, first = next(pair for pair in enumerate(messages) if _is_marked(pair[1]))
            unused = iter([padding + " "])

            def padded(text: str) -> str:
                return re.sub(marks.SPAN_START, lambda start: start[0] + next(unused, ""), text)

            messages[at] = _prefixed(first, padding + " ") if first.get(marks.WHOLE) else map_strings(first, padded)
        return replace(conversation, messages=tuple(messages))

    def _opened(self, conversation: Conversation) -> Conversation:
        messages, text = conversation.messages, self._text(self.opening).strip()
        has_system = bool(messages) and messages[0].get("role") == "system"
        if has_system and (self.role == "system" or _is_marked(self._item().messages[0])):
            return replace(conversation, messages=(_prefixed(messages[0], text + "\n"), *messages[1:]))
        if self.role == "system":
            return replace(conversation, messages=(_turn("system", text), *messages))
        own = _turn("user", text), _turn("assistant", self.answer)
        return replace(conversation, messages=(*messages[:has_system], *own, *messages[has_system:]))

    def _asked(self, question: list[int]) -> str:
        foot = self.renderer.template.around("user", reply=True)[1] if self.renderer.has_template else ""
        return self._text(question).removesuffix(foot)

    def _prompt(self, removed: Removed, question: list[int] | None) -> Prompt:
        conversation, passage = self._item(), self.passage
        if removed != "nothing":
            conversation = conversation.without_spans()
        if removed == "spans and echoes":
            conversation = conversation.without_marks(_ECHO)
        ending = self._text(self.tail) if question is None else self._asked(question)
        filler = self._text(passage.tokens[len(passage.tokens) - passage.filler :])
        space = " " * (not ending[:1].isspace())
        return self._rendered(self._opened(conversation).then(_turn("user", (filler + space + ending).strip())))

    def earlier_turn(self) -> Prompt:
        item = self._item()
        has_system = item.messages[0].get("role") == "system" and not _is_marked(item.messages[0])
        opening = _turn("user", self._text(self.opening).strip())
        return self._rendered(item.first(has_system).then(opening))

    def last_turn(self) -> Prompt:
        return self.history

    def edited_and_grown(self, question: list[int]) -> Prompt:
        turns = _turn("assistant", "Noted."), _turn("user", self._asked(question).strip())
        return self._rendered(self._prompt("spans", None).conversation.then(*turns))

    def continued(self, prompt: Prompt, answer: str) -> Prompt:
        """With the server's own answer: some keep a prompt only together with that."""
        return self._rendered(prompt.conversation.then(_turn("assistant", answer or "."), _turn("user", "Go on.")))
