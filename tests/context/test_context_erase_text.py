"""`erase_text`, and the leftovers that any erase reports."""

import copy
import dataclasses
import json
import re
import unicodedata
import warnings
from urllib.parse import quote, quote_plus

import pytest
from chatting import CARD, TOOLS, agent_tokenizer, assistant, billing, chat, chat_model, user, writing
from erasing import bits, context_of

from vestige import Context, LeftoverWarning, VestigeError
from vestige.core.conversation import as_json, with_arguments

pytestmark = pytest.mark.filterwarnings("error::vestige.LeftoverWarning")


def calling(arguments, call_id="1"):
    return assistant("", tool_calls=[{"id": call_id, "function": {"name": "charge", "arguments": arguments}}])


def plain(*parts):
    return context_of(chat_model(), *parts, tokenizer=agent_tokenizer())


@pytest.mark.parametrize("target", [CARD, re.compile(r"\d[\d ]{17}\d")])
@pytest.mark.parametrize("form", [lambda arguments: arguments, as_json])
def test_it_goes_from_text_arguments_results_and_imported_replies(target, form):
    context = chat([with_arguments(one, form) for one in billing()], TOOLS)
    ids, handles = context.ids, context.handles
    receipt = context.erase_text(target, replacement="[card]")
    assert bits(context) == bits(chat(billing("[card]"), TOOLS))
    assert (context.messages, context.handles) == ([with_arguments(one, form) for one in billing("[card]")], handles)
    assert [CARD in agent_tokenizer().decode(ids[one.start : one.stop]) for one in receipt.erased] == [True] * 4


@pytest.mark.parametrize(
    ("target", "before", "after"),
    [
        ("4821", [user("It is 48"), user("21, yes.")], [user("It is "), user(", yes.")]),
        ("48 21", [user("It is 48"), user("21, yes.")], [user("It is "), user(", yes.")]),
        ("4821", [user("48"), assistant("Go on."), user("21")], [user(""), assistant("Go on."), user("")]),
        (re.compile(r"\d{4}"), [user("a 48"), assistant("21 b")], [user("a "), assistant(" b")]),
        ("4821", [user("48482121!")], [user("!")]),
        ("rde", [user("the order")], [user("the or")]),
        ("4821", [calling({"pin": 4821, "n": [148210]})], [calling({"pin": "", "n": ["10"]})]),
        ("Zoë", [calling('{"to": {"Zo\\u00eb": "Zo\\u00eb B"}}')], [calling('{"to": {"": " B"}}')]),
        ('a"b', [{"role": "tool", "content": json.dumps(['xa"b'])}], [{"role": "tool", "content": '["x"]'}]),
        ("4821", [user([{"type": "text", "text": "a 4821"}])], [user([{"type": "text", "text": "a "}])]),
        ("4821", [assistant("Yes.", reasoning_content="4821?")], [assistant("Yes.", reasoning_content="?")]),
        ("4821", [calling('{"a": "4821", "a": "b"}')], [calling('{"a": "", "a": "b"}')]),
        ("user", [user("a user")], [user("a ")]),
    ],
)
def test_it_is_found_however_it_is_split_or_escaped(target, before, after):
    context = chat(before)
    context.erase_text(target)
    assert (context.messages, bits(context)) == (after, bits(chat(after)))


NAME = "Zoë & Sons/Köln"
WRITTEN = [
    unicodedata.normalize("NFD", NAME),
    "Zo\\u00EB \\u0026 Sons\\/K\\u00f6ln",
    json.dumps(json.dumps(NAME)[1:-1])[1:-1],
    quote(NAME),
    quote_plus(unicodedata.normalize("NFD", NAME)),
    "Zo&euml; &amp;%20Sons/K\\u00f6ln",
]


@pytest.mark.parametrize("target", [NAME, unicodedata.normalize("NFD", NAME), re.compile(r"Zoë & \w+/Köln")])
def test_it_is_matched_decoded_and_cut_from_the_raw_text(target):
    def parts(forms):
        text = "caf\\u00e9%21 " + ", ".join(forms)
        tools = [{"type": "function", "function": {"name": "charge", "description": text}}]
        return [user(text), calling({"to": forms}), {"role": "tool", "content": f'{{"to": "{text}"}}'}], tools

    (messages, tools), (left, left_tools) = parts(WRITTEN), parts(["#"] * len(WRITTEN))
    context, (text, _) = chat(messages, tools, "qwen2_5"), plain(messages[0]["content"])
    for one in (context, text):
        one.erase_text(target, replacement="#")
    assert (context.messages, context.tools, text.text) == (left, left_tools, left[0]["content"])
    assert bits(context) == bits(chat(left, left_tools, "qwen2_5"))


@pytest.mark.parametrize(
    ("pattern", "before", "after"),
    [
        (r"\b\d{4}\b", "PIN:\n4821", "PIN:\n"),
        (r"\w+@\w+\.org", "To:\nada@example.org\tsoon", "To:\n\tsoon"),
        (r"key=[^\s\"]+", "key=k7q2\nnext", "\nnext"),
        (r"\d+", "café 4821", "café "),
        (r"\b\d{4}\b", "密码是4821号", "密码是号"),
    ],
)
def test_a_pattern_leaves_a_tools_json_whole(pattern, before, after):
    def result(text):
        return [user("Hi."), {"role": "tool", "content": json.dumps({"text": text})}]

    context = chat(result(before))
    context.erase_text(re.compile(pattern))
    assert context.messages == result(after)


def test_it_goes_from_a_schemas_names_and_examples():
    def tools(value):
        properties = {f"pin{value}": {"type": "object", "default": {"id": value, f"k{value}": True}}}
        return [{"type": "function", "function": {"name": "charge", "parameters": {"properties": properties}}}]

    context = chat([user("Hi.")], tools("4821"), "qwen2_5")
    context.erase_text("4821")
    assert context.tools == tools("") and "4821" not in context.text


def test_a_pattern_is_reported_where_the_model_reads_it_and_no_edit_reaches():
    messages = [user("Hi."), calling({}, "pin004821"), {"role": "tool", "tool_call_id": "pin004821", "content": "ok"}]
    tokenizer = copy.deepcopy(agent_tokenizer())
    assert chat(messages).erase_text(re.compile(r"\d{6}")).leftovers == ()
    tokenizer.chat_template = "{% for one in messages %}{{ one.tool_call_id }} {{ one.content }}\n{% endfor %}"
    with pytest.warns(LeftoverWarning, match="tool_call_id"):
        Context.from_messages(chat_model(), tokenizer, messages).erase_text(re.compile(r"\d{6}"))


def test_a_character_may_be_split_between_appends_of_token_ids():
    ids = agent_tokenizer().encode("a 王明 b 李 c")
    context, _ = plain(*([token] for token in ids))
    context.erase_text("王明")
    assert context.text == "a  b 李 c"


@pytest.mark.parametrize("parameter", ["card", "id", "type"])
def test_it_goes_from_the_tools_whatever_a_parameter_is_called(parameter):
    def tools(example):
        properties = {parameter: {"type": "string", "description": f"Such as {example}."}}
        return [{"type": "function", "function": {"name": "charge", "parameters": {"properties": properties}}}]

    context = chat([user("Hi.")], tools("4821"), "qwen2_5")
    context.erase_text("4821")
    assert (context.tools, bits(context)) == (tools(""), bits(chat([user("Hi.")], tools(""), "qwen2_5")))


def test_plain_text_is_tokenised_as_if_it_had_been_appended_without_it():
    for secret in ("4821", "the order"):
        context, handles = plain("Notes:" + secret[:2], secret[2:] + " and", f" more{secret}.")
        context.erase_text(secret)
        assert (bits(context), context.handles) == (bits(plain("Notes:", " and", " more.")[0]), handles)


def test_appended_turns_keep_their_framing():
    def turns(*texts):
        context = Context(chat_model(), agent_tokenizer())
        for text in texts:
            context.append(text, role="user")
        return context

    context = turns("A user: 48", "21.")
    context.erase_text("4821")
    context.erase_text("user")
    assert bits(context) == bits(turns("A : ", "."))


@pytest.mark.parametrize("replies", ["drop", "keep", "regenerate"])
def test_generated_replies_after_it_follow_the_policy(replies):
    context = chat([user("The PIN is 4821.")])
    with writing("4821, or forty-eight twenty-one"):
        reply = context.generate(40)
    context.append("Thanks.", role="user")
    with writing("Noted."):
        assert context.erase_text("4821", replies=replies).replies_touched == (reply,)
    left = {"drop": [], "keep": [assistant(", or forty-eight twenty-one")], "regenerate": [assistant("Noted.")]}
    assert context.messages == [user("The PIN is ."), *left[replies], user("Thanks.")]
    assert "4821" not in context.text


def test_text_that_is_not_there_changes_nothing():
    context = chat(billing())
    before, receipt = bits(context), context.erase_text("4821")
    assert (receipt.erased, receipt.tokens_replayed, bits(context)) == ((), 0, before)


@pytest.mark.parametrize(
    ("erased", "kept", "found", "kind"),
    [
        ("The PIN is 4821.", "Your PIN, 4821, is saved.", "4821", "number"),
        ("My card is 4242 4242 4242 9911.", "Paid with 4242-4242-4242-9911 today.", "4242-4242-4242-9911", "number"),
        ("My card is 4242424242429911.", "It ends in 9911.", "9911", "number"),
        ("Use the code K7Q2ZP4M today.", "I tried k7q2zp4m.", "k7q2zp4m", "word"),
        ("Write to ada@example.org soon.", "Sent to Ada@example.org.", "Ada@example.org", "word"),
        ("I saw doctor Okonkwo.", "Okonkwo has replied.", "Okonkwo", "word"),
        ("The password is tangerine.", "Is it tangerine?", "tangerine", "word"),
        ("so we keep the key under the mat", "You keep the key under the mat?", "keep the key under the mat", "phrase"),
        ("This Is It", "You named this is it.", "this is it", "text"),
        ("i am ill", "You said: I am ill.", "I am ill", "text"),
        ("我的密码是青苹果树", "好，密码是青苹果树。", "密码是青苹果树", "phrase"),
        ("我的密码是青苹果树。", "已记下青苹果树了", "青苹果树", "word"),
        ("请转告王小明今晚开会", "我会通知王小明的", "王小明", "word"),
        ("我叫欧阳，谢谢", "你好欧阳先生", "欧阳", "word"),
        ("请发到ada@example.org谢谢", "已发往ada@example.org了", "ada@example.org", "word"),
        ("我见了Okonkwo医生", "Okonkwo回复了", "Okonkwo", "word"),
        ("合言葉はひまわりです。", "ひまわりを覚えました", "ひまわり", "word"),
        ("I saw doctor Núñez.", "See /who?is=Nu%CC%81n%CC%83ez", "Nu%CC%81n%CC%83ez", "word"),
        ('{"a": "I saw N\\u00fa\\u00f1ez"}', "Núñez has replied.", "Núñez", "word"),
        ("The PIN is 4821.", "好的，四八二一", "四八二一", "number"),
        ("Jané Doe", "Signed in as JaneDoe99.", "JaneDoe99", "text"),
        ("The PIN is 4821.", "Basic YWRhOjQ4MjE=", "YWRhOjQ4MjE", "number"),
        ("The PIN is 4821.", "好的４８２１", "４８２１", "number"),
    ],
)
def test_a_quotation_in_what_is_kept_is_reported_with_its_place(erased, kept, found, kind):
    context = chat([user(erased), user("Hello."), assistant(kept)])
    with pytest.warns(LeftoverWarning, match=r"messages\[1\]\['content'\]") as caught:
        receipt = context.erase(context.handles[0])
    (leftover,) = receipt.leftovers
    assert (leftover.handle, leftover.message, leftover.kind) == (context.handles[1], 1, kind)
    assert kept[leftover.characters.start : leftover.characters.stop] == found
    assert caught[0].filename == __file__
    told = f"{caught[0].message} {receipt} {dataclasses.asdict(receipt)}"
    assert found not in re.sub(r"Handle\(.*?\)|seconds\W+[\d.e-]+", "", told)


@pytest.mark.parametrize(
    ("erased", "kept"),
    [
        ("The PIN is 4821.", "The PIN is gone. The room is 12."),
        ("Please renew my order, 2 boxes.", "Your order of 2 boxes is on its way. Please wait."),
        ("Call 555 0134.", "It costs 1340."),
        ("请帮我查一下订单，密码是青苹果树。", "好的，我帮你查订单。请不要告诉别人密码。"),
        ('{"a": "caf\\u00e9"}', '{"b": "th\\u00e9"}'),
    ],
)
def test_ordinary_words_and_small_numbers_raise_no_warning(erased, kept):
    context = chat([user(erased), assistant(kept)])
    assert context.erase(context.handles[0]).leftovers == ()


@pytest.mark.parametrize(
    "erase",
    [
        lambda context: context.erase(context.handles[0]),
        lambda context: context.erase(range(4, context.handles[0].span.stop - 2)),
        lambda context: context.replace(context.handles[0], "No PIN."),
        lambda context: context.erase_text("PIN is 4821"),
        lambda context: context.sync([user("The PIN is [gone]."), *context.messages[1:]]),
    ],
)
def test_every_kind_of_erase_looks_in_arguments_and_in_the_ids_of_calls(erase):
    result = {"role": "tool", "tool_call_id": "pin_4821", "content": "ok"}
    context = chat([user("The PIN is 4821."), calling({"pin": 4821}), calling({}, "pin_4821"), result])
    handles = context.handles
    with pytest.warns(LeftoverWarning):
        found = [(one.handle, one.field) for one in erase(context).leftovers]
    assert found == [(handles[1], "tool_calls"), (handles[2], "tool_calls"), (handles[3], "tool_call_id")]


def test_a_rewording_raises_no_warning():
    context = chat([user("What is the shop called, and when does it open?"), assistant("The sign says what and when.")])
    receipt = context.sync([user("How is a shop called? When does it open?"), *context.messages[1:]])
    assert receipt.erased and receipt.leftovers == ()


def test_another_spelling_of_the_sought_text_is_reported_though_nothing_matches():
    with pytest.warns(LeftoverWarning):
        receipt = chat(billing()).erase_text(CARD.replace(" ", ""))
    assert receipt.erased == () and [one.message for one in receipt.leftovers] == [1, 2, 3, 4]


def test_leftovers_are_found_in_plain_text_and_in_token_ids():
    context, (secret, echo, _) = plain("The PIN is 4821.", " Again: 48", "21.")
    with pytest.warns(LeftoverWarning):
        assert [one.handle for one in context.erase(secret).leftovers] == [echo]
    context, (secret, echo) = context_of(chat_model(), [5, 6, 7, 8], [9, 5, 6, 7, 8])
    with pytest.warns(LeftoverWarning):
        assert [(one.handle, one.characters) for one in context.erase(secret).leftovers] == [(echo, range(1, 5))]


def test_a_warning_that_is_made_an_error_says_that_the_erase_is_done():
    context = chat([user("The PIN is 4821."), assistant("4821.")])
    with warnings.catch_warnings(action="error"), pytest.raises(LeftoverWarning) as error:
        context.erase(context.handles[0])
    assert "The span is erased" in error.value.__notes__[0]
    assert bits(context) == bits(chat([assistant("4821.")]))


@pytest.mark.parametrize(
    ("target", "options", "cause"),
    [
        ("", {}, "not empty"),
        (4821, {}, "as a string"),
        (re.compile(b"4821"), {}, "compiled pattern"),
        ("4242", {"replacement": None}, "must be text"),
        ("4242", {"replies": "kepp"}, "Did you mean 'keep'"),
    ],
)
def test_bad_input_is_refused(target, options, cause):
    context = chat(billing()[:2])
    with pytest.raises(VestigeError, match=cause):
        context.erase_text(target, **options)
    assert context.messages == billing()[:2]
