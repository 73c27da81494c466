"""Right and wrong relays, written as a user's would be."""

import copy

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
LEAKY = [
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
