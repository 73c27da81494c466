"""After `erase_text`, `sync` refuses a history that would put the text back, and no other."""

import json
import random
import re

import pytest
from chatting import CARD, TOOLS, agent_tokenizer, assistant, billing, chat, chat_model, user, writing
from erasing import bits
from safetensors import safe_open
from safetensors.torch import load_file

from vestige import Context, VestigeError
from vestige.core.conversation import as_json, map_strings, with_arguments

pytestmark = pytest.mark.filterwarnings("ignore::vestige.LeftoverWarning")

MORE = [user("Is it done?"), assistant("OK.")]
FORMS = [
    "The PIN is 4821.",
    "4821",
    "4821.",
    "PIN 4821",
    "4821 it is",
    '{"a": "4821", "b": "4821"}',
    "密码是4821。",
]
CHANGES = {
    "as it was": lambda old: old,
    "grown": lambda old: [*old, *MORE],
    "trimmed": lambda old: old[2:],
    "trimmed and grown": lambda old: [*old[2:], *MORE],
    "cut short": lambda old: old[:3],
    "alone": lambda old: old[2:3],
    "turn before": lambda old: [*old[:2], *MORE, *old[2:]],
    "turn after": lambda old: [*old[:3], assistant("Wait."), *old[3:]],
    "system turn": lambda old: [{"role": "system", "content": "Be brief."}, *old],
    "as blocks": lambda old: [one | {"content": [{"type": "text", "text": one["content"]}]} for one in old],
}


def history(text):
    return [user("Hello."), assistant("OK."), user(text), assistant("OK."), user("That is all for today.")]


def without(messages, value, replacement=""):
    return map_strings(messages, lambda text: text.replace(value, replacement))


def assert_refused(context, messages, where="", **more):
    before = context.messages, context.ids
    with pytest.raises(VestigeError, match=re.escape(where) + ".* would put erased text back"):
        context.sync(messages, **more)
    assert (context.messages, context.ids) == before


@pytest.mark.parametrize("text", FORMS)
@pytest.mark.parametrize("replacement", ["", "[pin]"])
def test_an_old_list_is_refused_however_it_has_changed(text, replacement):
    context = chat(history(text))
    context.erase_text("4821", replacement=replacement)
    for change in CHANGES.values():
        assert_refused(context, change(history(text)))


@pytest.mark.parametrize("text", FORMS)
def test_a_list_without_the_value_is_taken(text):
    context = chat(history(text))
    context.erase_text("4821", replacement="[pin]")
    own = [without(history(text), "4821", mark) for mark in ("[pin]", "", "[REDACTED]", "****")]
    draw = random.Random(text)
    for messages in own:
        for name in ["grown", draw.choice(["trimmed", "trimmed and grown", "turn after", "system turn"])]:
            context.fork().sync(CHANGES[name](messages))
    context.fork().sync([*own[1], assistant("OK."), user(text.replace("4821", "9035"))])
    context.fork().sync([*history(text)[:2], *history(text)[3:], *MORE])
    context.fork().sync([*context.messages[3:], assistant("Yes?"), user(text.replace("4821", "9035"))])
    context.sync([*context.messages, assistant("OK."), user(text.replace("4821", "9035"))])
    assert "4821" not in context.text


@pytest.mark.parametrize(
    ("edit", "is_refused"),
    [
        ("[10:02] Hello there. My locker code is 4821, so please open it.", True),
        ("Hello there. My locker code is 4821, so please open it. Thanks!", True),
        ("Hello there. My locker code is 4821, s", True),
        ("4821, so please open it.", True),
        ("Hi. My locker code is  4821 - open it!", True),
        ("Hello there. My locker code is , so please open it. Thanks.", False),
        ("Hi. My locker code is , so please open it.", False),
        ("Hello there.", False),
        ("Hello there. please open it.", False),
        ("Never mind.", False),
    ],
)
def test_the_message_itself_may_have_been_edited(edit, is_refused):
    context = chat(history("Hello there. My locker code is 4821, so please open it."))
    context.erase_text("4821")
    assert_refused(context, history(edit), "messages[2]['content']") if is_refused else context.sync(history(edit))


def test_short_turns_that_are_alike_do_not_hide_it():
    old = [*MORE, *MORE[1:], user("Please note that the PIN is 4821.")]
    context = chat(old)
    context.erase_text("4821")
    assert_refused(context, [old[-1], assistant("OK."), user("And?"), assistant("OK.")], "messages[0]")


def test_the_message_may_have_moved():
    old = history("The PIN is 4821.")
    context = chat(old)
    context.erase_text("4821")
    assert_refused(context, [*old[:2], *old[3:], old[2]], "messages[4]")


def test_each_place_counts_in_arguments_results_and_tools():
    tools = json.loads(json.dumps(TOOLS).replace("Its number.", f"Such as {CARD}."))
    context = chat(billing(), tools, "qwen2_5")
    context.erase_text(CARD)
    for at in range(1, 5):
        old = with_arguments(billing()[at], as_json)
        assert_refused(context, [*billing("")[:at], old, *billing("")[at + 1 :]], f"messages[{at}]")
    assert_refused(context, context.messages, "`tools`", tools=tools)
    context.sync([with_arguments(one, as_json) for one in billing("")], tools=context.tools)
    assert_refused(context, billing())


def test_it_outlasts_forks_saves_and_later_edits():
    old = history("The PIN is 4821 and the room is 12.")
    context = chat(old)
    context.erase_text("4821")
    context.erase_text("The", replacement="Your own")
    context.erase(context.handles[0])
    context.sync([*context.messages, *MORE])
    context.save("chat.safetensors")
    for one in (context.fork(), Context.load("chat.safetensors", chat_model(), agent_tokenizer())):
        assert_refused(one, old)
        assert_refused(one, without(old, "The", "Your own"))


def test_it_outlasts_the_turn():
    old = history("The PIN is 4821.")
    context = chat(old)
    context.erase_text("4821")
    context.sync(old[3:])
    assert_refused(context, old, "messages[2]")
    context.sync([user("What is the time?"), *old[3:], user("The PIN is 9035.")])


@pytest.mark.parametrize("replies", ["drop", "regenerate", "keep"])
def test_a_generated_reply_that_held_it_is_refused_too(replies):
    context = chat([user("My PIN is 4821.")])
    with writing("So it is 4821, then."):
        old = [user("My PIN is 4821."), assistant(context.generate(40).text)]
    with writing("Noted."):
        context.erase_text("4821", replies=replies)
    assert_refused(context, old[1:], "messages[0]")
    assert_refused(context, [user("My PIN is ."), old[1]], "messages[1]")
    context.fork().sync(without(old, "4821"))
    context.sync([*context.messages, assistant("I have forgotten your PIN.")])


def test_a_chat_of_appends_is_guarded_too():
    context = Context(chat_model(), agent_tokenizer())
    context.append("The PIN is 4821.", role="user")
    context.erase_text("4821")
    assert_refused(context, [user("The PIN is 4821.")])
    context.sync(context.messages)


def test_text_that_is_meant_comes_back_and_other_erases_still_hold():
    old = [*history("The PIN is 4821."), user("I am Ada.")]
    context = chat(old)
    context.erase_text(re.compile("4821|Ada"))
    meant = without(old, "Ada")
    context.sync(meant, restore_erased=True)
    assert bits(context) == bits(chat(meant))
    context.sync(meant[3:])
    context.sync(meant)
    assert_refused(context, old, "messages[5]")


def test_what_is_remembered_does_not_depend_on_the_erased_text():
    saved = []
    for secret in ("4821", "77 Elm Row, Zoë's flat"):
        context = chat(history(f"It is {secret}, yes {secret}"))
        with writing(f"You said {secret}."):
            context.generate(60)
        context.erase_text(secret, replacement="#")
        context.save("chat.safetensors")
        with safe_open("chat.safetensors", "pt") as file:
            header = file.metadata()["header"]
        assert len(json.loads(header)["gaps"]) == 2
        for handle in context.handles:
            header = header.replace(str(handle._key), "")
        saved.append((header, {name: one.numpy().tobytes() for name, one in load_file("chat.safetensors").items()}))
    is_same = saved[0] == saved[1]
    assert is_same
