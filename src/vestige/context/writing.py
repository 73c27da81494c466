"""A reply as it is written, token by token: which token comes next, when it ends, and what can be shown."""

from dataclasses import replace

from torch import Tensor

from vestige.context.compose import Composer
from vestige.context.sampling import Sampler, Sampling
from vestige.context.segments import Segment, as_tokens

_PART_OF_A_CHARACTER = "\ufffd"


class ReplyWriter:
    """Goes on from the tokens that `segment` has. `earlier` are the ids before it, and `room` how many more fit."""

    def __init__(self, segment: Segment, sampling: Sampling, earlier: list[int], room: int, composer: Composer) -> None:
        self._segment, self._sampling, self._composer = segment, sampling, composer
        self._tokens: list[int] = segment.tokens.tolist()
        self._ids = earlier + self._tokens
        self._limit = min(sampling.max_new_tokens, len(self._tokens) + room)
        self._sampler: Sampler | None = None
        self.has_stopped = False
        self.was_trimmed = False
        """Whether a stop string took back tokens that the model has read, or left one that it has not."""

    @property
    def is_done(self) -> bool:
        return self.has_stopped or len(self._tokens) >= self._limit

    def segment(self) -> Segment:
        return replace(
            self._segment,
            tokens=as_tokens(self._tokens),
            pending=False,
            stepped=not self.was_trimmed,
            finish_reason="stop" if self.has_stopped else "length",
        )

    def next_token(self, logits: Tensor) -> int | None:
        """The token that the model must now read. None if the reply has stopped."""
        self._sampler = self._sampler or Sampler(self._sampling, logits, len(self._tokens))
        token = self._sampler.choose(self._ids, logits)
        if token in self._sampling.stops or self._completes_a_stop_string(token):
            self.has_stopped = True
            return None
        self._tokens.append(token)
        self._ids.append(token)
        return token

    def _completes_a_stop_string(self, token: int) -> bool:
        """If so, the reply is cut back to just before the string."""
        if not self._sampling.stop_strings:
            return False
        decode = self._composer.decode
        checked, text = self.characters_written(), decode([*self._tokens, token])
        found = [text.find(stop, max(0, checked - len(stop) + 1)) for stop in self._sampling.stop_strings]
        if max(found) < 0:
            return False

        kept, whole = text[: min(at for at in found if at >= 0)], list(self._tokens)
        while not kept.startswith(decode(whole)):
            whole.pop()
        # The string may begin inside a token. Some tokenizers put a space before what is encoded alone.
        tokens = whole + self._composer.encode(kept[len(decode(whole)) :])
        if decode(tokens) != kept:
            tokens = self._composer.renderer.control_text(kept)
        self.was_trimmed, self._tokens = tokens != self._tokens, tokens
        return True

    def characters_written(self) -> int:
        return len(self._composer.decode(self._tokens).rstrip(_PART_OF_A_CHARACTER))

    def settled_text(self) -> str:
        """Without an end that may yet become part of a stop string or of another character."""
        text = self._composer.decode(self._tokens)
        if self.is_done:
            return text
        text = text.rstrip(_PART_OF_A_CHARACTER)
        starts = (stop[:size] for stop in self._sampling.stop_strings for size in range(1, len(stop)))
        return text[: len(text) - max((len(start) for start in starts if text.endswith(start)), default=0)]
