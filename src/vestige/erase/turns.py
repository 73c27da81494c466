"""The text that a chat template puts around each turn, so that turns can be appended and erased singly."""

from os.path import commonprefix

from vestige.errors import VestigeError, unknown
from vestige.items.prompts import Prompter

_MARK = "\ue000turn\ue001"


class Turns:
    def __init__(self, prompter: Prompter) -> None:
        if not prompter.templated:
            raise VestigeError("the tokenizer has no chat template: append plain text instead")
        self.prompter = prompter
        opening, closing = self._around("user")
        prompting = self._around("user", reply=True)[1]
        _, to_assistant, to_user, _ = self._around("user", "assistant", "user")
        user_end = commonprefix([closing, prompting, to_assistant])
        assistant_end = user_end if to_user.startswith(user_end) else self._around("user", "assistant")[2]
        user_start = to_user.removeprefix(assistant_end)
        if not to_user.startswith(assistant_end) or not opening.endswith(user_start):
            raise VestigeError("this chat template does not frame turns one by one: append token ids instead")
        self.preamble = opening.removesuffix(user_start)
        self.reply_start = prompting.removeprefix(user_end)
        self.frames = {
            "user": (user_start, user_end),
            "assistant": (to_assistant.removeprefix(user_end), assistant_end),
        }

    def _around(self, *roles: str, reply: bool = False) -> list[str]:
        parts = self.prompter.render([{"role": role, "content": _MARK} for role in roles], reply=reply).split(_MARK)
        if len(parts) != len(roles) + 1:
            raise VestigeError(f"this chat template drops or repeats a turn among: {', '.join(roles)}")
        return parts

    def opening(self, role: str) -> list[int]:
        """What comes before a first turn of `role`. A system turn takes the place of a default one."""
        bos = self.prompter.tokenizer.bos_token or ""
        is_framing = self.frames["user"][0].startswith(bos) or not self.preamble.startswith(bos)
        return self.framing(("" if is_framing else bos) if role == "system" else self.preamble)

    def framing(self, text: str) -> list[int]:
        return self.prompter.encode([text], [range(0)])[0].ids

    def turn(self, role: str, content: str) -> list[int]:
        if role == "system":
            before, between, _ = self._around("system", "user")
            if not between.endswith(self.frames["user"][0]):
                raise VestigeError("this chat template has no system turn: put the text in the first user turn")
            start = before.removeprefix(self.prompter.tokenizer.decode(self.opening(role)))
            end = between.removesuffix(self.frames["user"][0])
        elif role in self.frames:
            start, end = self.frames[role]
        else:
            raise VestigeError(unknown("role", role, ["system", *self.frames]))
        return self.prompter.encode([start + content + end], [range(len(start), len(start) + len(content))])[0].ids
