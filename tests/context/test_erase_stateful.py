"""Any mixture of calls leaves what a plain re-encode gives, and a twin with other secrets the same bits."""

import pytest
from erasing import assert_matches_stock, bits, stock_logits
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from tiny import tiny

from vestige import Context

TOKENS = st.lists(st.integers(3, 119), max_size=7)
NUMBERS = st.integers(0, 60)
POLICIES = st.sampled_from(["drop", "keep"])


class Session(RuleBasedStateMachine):
    """`expected` is the test's own account: each token, its handle, and whether the model wrote it."""

    def __init__(self, model):
        super().__init__()
        self.model, self.expected = model, []

    @initialize(budget=st.sampled_from([0, 12_000, 2**20]), interval=st.integers(2, 9), first=TOKENS)
    def begin(self, budget, interval, first):
        self.context = Context(self.model, checkpoint_bytes=budget, checkpoint_interval=interval)
        self.append([5, *first], False)

    @property
    def ids(self):
        return [token for token, _, _ in self.expected]

    def check(self):
        assert self.context.ids == self.ids
        if self.ids:
            assert_matches_stock(self.context, self.model, self.ids)

    def cut(self, span, replies, new=()):
        later = [entry for entry in self.expected[span.stop :] if replies == "keep" or not entry[2]]
        self.expected = [*self.expected[: span.start], *new, *later]
        self.check()

    def some_range(self, start, length):
        start %= len(self.ids)
        return range(start, min(start + 1 + length % 9, len(self.ids)))

    @rule(tokens=TOKENS, private=st.booleans())
    def append(self, tokens, private):
        handle = self.context.append(tokens, private=private)
        self.expected += [(token, handle, False) for token in tokens]
        self.check()

    @precondition(lambda self: self.expected)
    @rule(count=st.integers(1, 3), temperature=st.sampled_from([0.0, 1.0]), private=st.booleans())
    def generate(self, count, temperature, private):
        handle = self.context.generate(count, temperature=temperature, seed=count, private=private)
        written = self.context.ids[len(self.ids) :]
        if written and not temperature:
            logits = stock_logits(self.model, self.context.ids)[len(self.ids) - 1 : -1]
            assert (logits.max(-1).values - logits[range(len(written)), written]).max() < 1e-3
        self.expected += [(token, handle, True) for token in written]
        self.check()

    @precondition(lambda self: self.expected)
    @rule(at=NUMBERS, replies=POLICIES, new=st.none() | TOKENS)
    def edit_a_handle(self, at, replies, new):
        handle = self.expected[at % len(self.ids)][1]
        own = [index for index, entry in enumerate(self.expected) if entry[1] == handle]
        if new is None:
            self.context.erase(handle, replies=replies)
        else:
            self.context.replace(handle, new, replies=replies)
        self.cut(range(own[0], own[-1] + 1), replies, [(token, handle, False) for token in new or ()])

    @precondition(lambda self: self.expected)
    @rule(start=NUMBERS, length=NUMBERS, replies=POLICIES, new=st.none() | TOKENS)
    def edit_a_range(self, start, length, replies, new):
        span = self.some_range(start, length)
        handle = self.expected[span.start][1]
        if new is None:
            self.context.erase(span, replies=replies)
        else:
            self.context.replace(span, new, replies=replies)
        self.cut(span, replies, [(token, handle, False) for token in new or ()])

    @rule(secrets=st.tuples(TOKENS, TOKENS), private=st.booleans(), suffix=TOKENS)
    def erase_beside_a_twin(self, secrets, private, suffix):
        self.context.save("twin.safetensors")
        twin = Context.load("twin.safetensors", self.model)
        for context, secret in zip((self.context, twin), secrets, strict=True):
            span = context.append(secret, private=private)
            after = context.append([6, *suffix])
            reply = context.generate(2)
            context.erase(span, replies="regenerate")
        assert bits(self.context) == bits(twin)
        self.context = twin
        self.expected += [(token, after, False) for token in (6, *suffix)]
        self.expected += [(token, reply, True) for token in twin.ids[len(self.ids) :]]
        self.check()


@pytest.mark.parametrize(
    "family", ["qwen3_5", *(pytest.param(one, marks=pytest.mark.exhaustive) for one in ("gemma3", "falcon_h1"))]
)
def test_any_mixture_of_calls_matches_a_plain_re_encode(family):
    quick = settings(
        max_examples=6,
        stateful_step_count=12,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Session(tiny(family)), settings=quick)
