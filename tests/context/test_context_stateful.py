"""Any mixture of calls on a chat, against the test's own list of messages and a context built from scratch."""

import re
from copy import deepcopy
from itertools import islice

import pytest
from chatting import TOOLS, agent_tokenizer, assistant, billing, chat_model, templated, user, with_template, writing
from erasing import assert_matches_stock, bits
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from vestige import Context
from vestige.context.calls import CallSizes
from vestige.core.conversation import map_strings

pytestmark = pytest.mark.filterwarnings("ignore::vestige.LeftoverWarning")

SECRETS = ["4821", "Zoë", "the order"]
TEXTS = st.lists(st.sampled_from([*SECRETS, "is", "late,", "No."]), min_size=1, max_size=4).map(" ".join)
EXCHANGES = st.one_of(
    TEXTS.map(lambda text: [user(text)]),
    TEXTS.map(lambda text: [assistant(text, reasoning_content=text)]),
    TEXTS.map(lambda text: billing(text)[2:4]),
)
NUMBERS = st.integers(0, 60)
POLICIES = st.sampled_from(["drop", "keep"])
OPTIONS = st.fixed_dictionaries(
    {
        "checkpoint_interval": st.sampled_from([24, 1024]),
        "checkpoint_spacing": st.sampled_from([1, 30]),
        "checkpoint_bytes": st.sampled_from([0, 30_000, 2**24]),
        "host_checkpoint_bytes": st.sampled_from([0, 60_000]),
    }
)


class Chat(RuleBasedStateMachine):
    """`messages` is the test's own account, and `generated` says which of them the model wrote."""

    def __init__(self, model, tokenizer, tools):
        super().__init__()
        self.model, self.tokenizer, self.tools, self.left_behind = model, tokenizer, tools, []

    def from_scratch(self, messages):
        return Context.from_messages(self.model, self.tokenizer, messages, self.tools, **self.options)

    def check(self):
        assert self.context.messages == self.messages
        assert self.context.ids == templated(self.tokenizer, self.messages, self.tools)
        # Not in the assert: under CI, pytest would spend minutes on a diff of the bytes.
        is_identical = bits(self.context) == bits(self.from_scratch(self.messages))
        assert is_identical

    def edited(self, new, replies):
        """`new` has each message as it is now, or None. Replies from the first change on follow the policy."""
        changed = [at for at, pair in enumerate(zip(self.messages, new, strict=True)) if pair[0] != pair[1]]
        first = min(changed) if changed and replies == "drop" else len(new)
        kept = [at for at, one in enumerate(new) if one and not (self.generated[at] and at >= first)]
        self.messages, self.generated = [new[at] for at in kept], [self.generated[at] for at in kept]
        if changed:
            self.check()

    def teardown(self):
        for branch, held in self.left_behind:
            assert (branch.messages, bits(branch)) == held

    @initialize(options=OPTIONS, later=st.lists(EXCHANGES, max_size=2))
    def begin(self, options, later):
        self.options, self.messages = options, [user("Hello."), *(one for exchange in later for one in exchange)]
        self.context, self.generated = self.from_scratch(self.messages), [False] * len(self.messages)

    @rule(text=TEXTS, private=st.booleans())
    def append(self, text, private):
        self.context.append(text, role="user", private=private)
        self.messages, self.generated = [*self.messages, user(text)], [*self.generated, False]
        self.check()

    @rule(at=NUMBERS, count=st.integers(0, 2), new=st.just([]) | EXCHANGES)
    def sync(self, at, count, new):
        at = 1 + at % len(self.messages)
        handles = [handle for handle, is_reply in zip(self.context.handles, self.generated, strict=True) if is_reply]
        self.messages = [*self.messages[:at], *new, *self.messages[at + count :]]
        self.context.sync(self.messages)
        self.generated = [handle in handles and handle.finish_reason is not None for handle in self.context.handles]
        self.check()

    @rule(text=TEXTS, stop=st.sampled_from(["21", "late", "?"]), pieces=st.none() | st.integers(1, 3))
    def stream(self, text, stop, pieces):
        with writing(text, self.tokenizer):
            shown = "".join(islice(self.context.stream(40, stop=stop, continue_reply=False), pieces))
        reply = self.context.messages[-1]
        assert shown == text.partition(stop)[0] if pieces is None else text.startswith(reply["content"])
        assert reply["content"].startswith(shown)
        prompt = templated(self.tokenizer, self.messages, self.tools, reply=True)
        assert self.context.ids[: len(prompt)] == prompt
        assert_matches_stock(self.context, self.model, self.context.ids)
        self.messages, self.generated = [*self.messages, assistant(reply["content"])], [*self.generated, True]

    @precondition(lambda self: len(self.messages) > 1)
    @rule(at=NUMBERS, replies=POLICIES)
    def erase(self, at, replies):
        at = 1 + at % (len(self.messages) - 1)
        self.context.erase(self.context.handles[at], replies=replies)
        self.edited([None if index == at else one for index, one in enumerate(self.messages)], replies)

    @rule(secret=st.sampled_from(SECRETS), as_pattern=st.booleans(), replies=POLICIES)
    def erase_text(self, secret, as_pattern, replies):
        escaped = secret.replace("ë", "\\u00eb")  # As a tool's result has it.
        target = re.compile(f"{secret}|{re.escape(escaped)}") if as_pattern else secret
        self.context.erase_text(target, replacement="#", replies=replies)
        self.edited(map_strings(self.messages, lambda text: text.replace(secret, "#").replace(escaped, "#")), replies)

    @rule(texts=st.tuples(TEXTS, TEXTS))
    def regenerate_beside_a_twin(self, texts):
        twins = [self.context.fork(), self.context.fork()]
        for twin, text in zip(twins, texts, strict=True):
            secret = twin.append(text, role="user")
            twin.append("And?", role="user")
            twin.generate(2, temperature=1.0, seed=0)
            twin.erase(secret, replies="regenerate")
        fresh = self.from_scratch([*self.messages, user("And?")])
        fresh.generate(2, temperature=1.0, seed=0)
        assert bits(twins[0]) == bits(twins[1]) == bits(fresh)

    @rule(how=st.sampled_from(["go on in the fork", "stay", "load"]))
    def branch(self, how):
        held = (deepcopy(self.messages), bits(self.context))
        if how == "load":
            self.context.save("chat.safetensors")
            other = Context.load("chat.safetensors", self.model, self.tokenizer)
        else:
            other = self.context.fork()
        if how != "stay":
            self.context, other = other, self.context
        self.left_behind.append((other, held))


def run(family, template, examples):
    tokenizer, tools = (with_template(template), None) if template else (agent_tokenizer(), TOOLS)
    quick = settings(
        max_examples=examples,
        stateful_step_count=12,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
        report_multiple_bugs=False,
    )
    run_state_machine_as_test(lambda: Chat(chat_model(family), tokenizer, tools), settings=quick)


@pytest.mark.parametrize("template", [None, "qwen3"])
def test_any_mixture_of_calls_matches_a_context_built_from_scratch(template):
    run("lfm2", template, examples=6)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("family", "template"), [("qwen3_5", "qwen3_5_nothink"), ("gemma3", None), ("lfm2", "lfm2")])
def test_so_it_does_in_other_families(family, template):
    run(family, template, examples=10)


def test_it_notices_a_state_that_is_trusted_too_far(monkeypatch):
    monkeypatch.setattr(CallSizes, "shared", lambda self, old, new, position: min(old.length, new.length))
    with pytest.raises(AssertionError):
        run("lfm2", None, examples=6)
