"""A GGUF file's own tokenizer and chat template, behind the part of transformers' interface that vestige uses."""

import ctypes
from typing import Any

import llama_cpp as llama
import numpy as np
from tokenizers import AddedToken, Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from vestige.backends.llama_cpp.library import Model
from vestige.errors import VestigeError

_LONGEST_PIECE = 1024


class GgufTokenizer(PreTrainedTokenizerFast):  # type: ignore[misc]
    """llama.cpp itself splits the text. The base class holds the vocabulary and renders the template."""

    def __init__(self, model: Model) -> None:
        vocab, every = model.vocab, range(model.vocabulary)
        if llama.llama_vocab_type(vocab) == llama.LLAMA_VOCAB_TYPE_NONE:
            raise VestigeError("this GGUF file holds no tokenizer: name one with --tokenizer")
        names = [llama.llama_vocab_get_text(vocab, token).decode(errors="replace") for token in every]
        words = Tokenizer(WordLevel({name: token for token, name in enumerate(names)}))
        for token, flags in ((token, llama.llama_vocab_get_attr(vocab, token)) for token in every):
            if flags & (llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_USER_DEFINED):
                special, lstrip = flags & llama.LLAMA_TOKEN_ATTR_CONTROL, flags & llama.LLAMA_TOKEN_ATTR_LSTRIP
                added = AddedToken(names[token], special=bool(special), lstrip=bool(lstrip), normalized=False)
                words.add_tokens([added])
        ends = {"bos_token": llama.llama_vocab_bos(vocab), "eos_token": llama.llama_vocab_eos(vocab)}
        super().__init__(
            tokenizer_object=words,
            chat_template=model.metadata("tokenizer.chat_template") or None,
            **{name: names[token] for name, token in ends.items() if token in every},
        )
        self._gguf, buffer = model, ctypes.create_string_buffer(_LONGEST_PIECE)
        sizes = (llama.llama_token_to_piece(vocab, token, buffer, len(buffer), 0, True) for token in every)
        self._pieces = [buffer.raw[: max(0, size)] for size in sizes]
        self._adds_a_space = self._pieces[self.encode("a", add_special_tokens=False)[0]].startswith(b" ")

    def encode(self, text: str, add_special_tokens: bool = True, **options: Any) -> list[int]:
        data = text.encode()
        ids = (llama.llama_token * (3 * len(data) + 8))()
        count: int = llama.llama_tokenize(self._gguf.vocab, data, len(data), ids, len(ids), add_special_tokens, True)
        return list(ids[:count])

    def decode(self, token_ids: Any, skip_special_tokens: bool = False, **options: Any) -> str:
        """Not by `llama_detokenize`, which takes out the spaces before punctuation."""
        ids, vocab = np.ravel(token_ids).tolist(), self._gguf.vocab
        shown = (token for token in ids if not (skip_special_tokens and llama.llama_vocab_is_control(vocab, token)))
        text = b"".join(self._pieces[token] for token in shown).decode(errors="replace")
        return text.removeprefix(" ") if self._adds_a_space else text

    def _offsets(self, text: str, ids: list[int]) -> list[tuple[int, int]]:
        data, at, offsets = text.encode(), 0, []
        # How many characters have begun before each byte.
        begun = [0, *np.cumsum(np.frombuffer(data, np.uint8) & 0xC0 != 0x80).tolist()]
        for piece in (self._pieces[token] for token in ids):
            # SentencePiece adds a space before text, and some control tokens take in the white space around them.
            if not data.startswith(piece, at):
                piece = piece.removeprefix(b" ")
                at += 0 if data.startswith(piece, at) else len(data[at:]) - len(data[at:].lstrip())
            if not data.startswith(piece, at):
                raise VestigeError("this file's tokenizer rewrites text, so spans cannot be found: give --tokenizer")
            offsets.append((begun[at + 1] - 1 if piece else begun[at], begun[at + len(piece)]))
            at += len(piece)
        return offsets

    def __call__(self, text: str | list[str], add_special_tokens: bool = True, **options: Any) -> dict[str, Any]:
        texts = [text] if isinstance(text, str) else text
        ids = [self.encode(one, add_special_tokens) for one in texts]
        found: dict[str, Any] = {"input_ids": ids}
        if options.get("return_offsets_mapping"):
            found["offset_mapping"] = list(map(self._offsets, texts, ids))
        return {name: rows[0] for name, rows in found.items()} if isinstance(text, str) else found
