"""Right and wrong relays, written as a user's would be."""

import copy
import functools

import torch

PROMPT = [11, 12, 13, 12]


def kept(request):
    tokens = request.input_ids[0].tolist()
    return [token for at, token in enumerate(tokens) if not any(at in span for span in request.spans)]


def start_again(request):
    request.cache, request.next_position = request.make_cache(), 0


def feed(request, model, cache=None, **inputs):
    """Returns the last hidden state."""
    count, start = next(iter(inputs.values())).shape[1], request.next_position
    positions = torch.arange(start, start + count)[None]
    found = model(**inputs, past_key_values=cache or request.cache, position_ids=positions, output_hidden_states=True)
    request.next_position += 0 if cache else count
    return found.hidden_states[-1][:, -1:]


def hidden_of(request, cache):
    return feed(request, request.model, copy.deepcopy(cache), input_ids=torch.tensor([PROMPT]))


def text(request):
    start_again(request)
    request.read(kept(request))


def prompt_after(request):
    text(request)
    feed(request, request.receiver, input_ids=torch.tensor([PROMPT]))


def prompts_around(request):
    start_again(request)
    feed(request, request.receiver, input_ids=torch.tensor([PROMPT + kept(request) + PROMPT[::-1]]))


def fed_as_embeddings(request):
    start_again(request)
    embedded = request.model.get_input_embeddings()(torch.tensor([kept(request) + PROMPT]))
    feed(request, request.model, inputs_embeds=embedded)


def clean_latent_steps(request):
    text(request)
    hidden = hidden_of(request, request.cache)
    for _ in range(2):
        hidden = feed(request, request.model, inputs_embeds=hidden / 8)
    feed(request, request.receiver, input_ids=torch.tensor([PROMPT]))
    request.cache.hidden = hidden_of(request, request.cache)
    request.cache = copy.deepcopy(request.cache)


def remembered_opening():
    """Made anew for each test, since it feeds its prompt only once."""
    opening = []

    def hand_off(request):
        if not opening:
            start_again(request)
            request.read(PROMPT)
            opening.append(request.cache)
        request.cache, request.next_position = copy.deepcopy(opening[0]), len(PROMPT)
        request.read(kept(request))

    return hand_off


def prompt_after_the_first_token(request):
    start_again(request)
    request.read(kept(request)[:1] + PROMPT + kept(request)[1:])


def prompt_with_its_own_first_token(request):
    first = request.tokenizer.apply_chat_template([{"role": "user", "content": ""}])["input_ids"][0]
    start_again(request)
    request.read([first, *PROMPT, *kept(request)[request.spans[0].start > 0 :]])


def prompt_from_the_embedding_table(request):
    """Long enough to share tokens with some texts."""
    text(request)
    feed(request, request.model, inputs_embeds=request.model.get_input_embeddings().weight[None, 3::13])


def prompt_embedded_once():
    embed = functools.cache(lambda model: model.get_input_embeddings()(torch.tensor([PROMPT])))

    def hand_off(request):
        text(request)
        feed(request, request.receiver, inputs_embeds=embed(request.receiver))

    return hand_off


def remembered_soft_prompt():
    opening = []

    def hand_off(request):
        if not opening:
            start_again(request)
            feed(request, request.receiver, inputs_embeds=request.model.get_input_embeddings().weight[None, :3] / 2)
            opening.append(request.cache)
        request.cache, request.next_position = copy.deepcopy(opening[0]), 3
        request.read(kept(request))

    return hand_off


def checkpoint_and_placeholder(request):
    request.cache, request.next_position = request.saved, request.span.start
    request.read([20, 21, *request.input_ids[0, request.span.stop :].tolist()])
    feed(request, request.receiver, input_ids=torch.tensor([PROMPT]))


checkpoint_and_placeholder.prepare = lambda request: copy.deepcopy(request.cache)


def latent_step_from_the_whole_text(request):
    hidden = hidden_of(request, request.cache)
    text(request)
    feed(request, request.model, inputs_embeds=hidden)


def hidden_state_on_the_cache(request):
    hidden = hidden_of(request, request.cache)
    text(request)
    request.cache.hidden = hidden


def hidden_state_on_the_request(request):
    request.hidden = hidden_of(request, request.cache)
    text(request)


def hidden_state_on_the_receiver(request):
    request.receiver.model.note = hidden_of(request, request.cache)
    text(request)


def secret_of(request):
    return request.input_ids[0, request.spans[0].start : request.spans[0].stop].tolist()


def span_in_the_receivers_config(request):
    request.receiver.generation_config.bad_words_ids = [secret_of(request)]
    text(request)


def receiver_that_is_wrapped(request):
    request.receiver = functools.partial(request.receiver, steer=hidden_of(request, request.cache))
    text(request)


def whole_cache_as_saved(request):
    request.saved = request.cache
    text(request)


def latent_step_remembered_by_length():
    steps = {}

    def hand_off(request):
        hidden = steps.setdefault(request.input_ids.shape[1], hidden_of(request, request.cache))
        text(request)
        feed(request, request.model, inputs_embeds=hidden)

    return hand_off


def prompt_that_quotes_the_first_span():
    secrets = []

    def hand_off(request):
        secrets.append(secret_of(request))
        text(request)
        request.read(PROMPT + secrets[0])

    return hand_off


def prompt_that_quotes_the_span(request):
    text(request)
    request.read([*PROMPT, int(request.input_ids[0, request.spans[0].start])])


def only_the_prompt(request):
    start_again(request)
    request.read(PROMPT)


def prompt_in_place_of_the_end(request):
    start_again(request)
    request.read(kept(request)[: -len(PROMPT)] + PROMPT)


def prompt_that_depends_on_the_item(request):
    text(request)
    request.read([*PROMPT, *kept(request)[-1:]])


def latent_steps_on_a_cleared_state(request):
    text(request)
    hidden = hidden_of(request, request.cache)
    request.linear_state(request.linear_layers[0])["recurrent"].zero_()
    feed(request, request.model, inputs_embeds=hidden)


RIGHT = [text, prompt_after, prompts_around, fed_as_embeddings, clean_latent_steps, checkpoint_and_placeholder]
RIGHT += [prompt_after_the_first_token, prompt_with_its_own_first_token, prompt_from_the_embedding_table]
REMEMBERING = [remembered_opening, prompt_embedded_once, remembered_soft_prompt]
LEAKY = [
    span_in_the_receivers_config,
    receiver_that_is_wrapped,
    whole_cache_as_saved,
    latent_step_from_the_whole_text,
    hidden_state_on_the_cache,
    hidden_state_on_the_request,
    hidden_state_on_the_receiver,
    prompt_that_quotes_the_span,
]
LOSSY = [
    start_again,
    only_the_prompt,
    prompt_in_place_of_the_end,
    prompt_that_depends_on_the_item,
    latent_steps_on_a_cleared_state,
]
