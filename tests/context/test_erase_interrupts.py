"""An interrupt at any line of the eraser leaves the old context or the new one, never a mixture."""

import sys
from pathlib import Path

import pytest
from erasing import bits, buffers, context_of, is_wiped
from tiny import build, random_ids

import vestige.context

FOLDER = str(Path(vestige.context.__file__).parent)
PREFIX, SECRET, SUFFIX = random_ids(3, 0), random_ids(2, 1), random_ids(2, 2)


@pytest.fixture(scope="module")
def model():
    return build("falcon_h1", num_hidden_layers=1)


def traced(action, stop_at=None):
    """The (file, line, visit) of each line that `action` runs in the eraser; `stop_at` is interrupted."""
    visits, steps = {}, []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(FOLDER):
            return None
        if event == "line":
            place = (frame.f_code.co_filename, frame.f_lineno)
            visits[place] = visits.get(place, 0) + 1
            steps.append((*place, visits[place]))
            if steps[-1] == stop_at:
                raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(previous)
    return steps


def first_and_last_visits(steps):
    """Of the files that change state."""
    steps = [step for step in steps if Path(step[0]).name in ("context.py", "replay.py", "state.py", "checkpoints.py")]
    last = {step[:2]: step for step in steps}
    return [step for step in steps if step[2] == 1 or step == last[step[:2]]]


def test_an_interrupted_erase_has_happened_wholly_or_not_at_all(model):
    def prepared():
        context, (_, span, _) = context_of(model, PREFIX, SECRET, SUFFIX, private=[1, 2])
        context.generate(1)
        return context, lambda: context.erase(span, replies="regenerate")

    context, erase = prepared()
    old, steps, new = bits(context), traced(erase), bits(context)
    outcomes = set()
    for step in first_and_last_visits(steps):
        context, erase = prepared()
        innocent = {id(tensor) for tensor in context._state.checkpoints[0].held}
        held = [tensor for tensor in buffers(context) if id(tensor) not in innocent]
        with pytest.raises(KeyboardInterrupt) as interrupt:
            traced(erase, step)
        erased = hasattr(interrupt.value, "__notes__")
        if erased:  # At once, without waiting for the next use. Rows before the span may stay.
            later = [t[:, :, len(PREFIX) :] if t.ndim == 4 and t.shape[2] == len(old[0]) else t for t in held]
            assert not any(tensor.any() for tensor in later), step
        assert bits(context) == (new if erased else old), step
        outcomes.add(erased)
    assert outcomes == {False, True}


def test_an_interrupted_append_has_happened_wholly_or_not_at_all(model):
    def prepared():
        context, _ = context_of(model, PREFIX, checkpoint_interval=3)
        return context, lambda: context.append(SECRET + SUFFIX, private=True)

    context, append = prepared()
    old, steps, new = bits(context), traced(append), bits(context)
    for step in first_and_last_visits(steps):
        context, append = prepared()
        with pytest.raises(KeyboardInterrupt):
            traced(append, step)
        assert bits(context) in (old, new), step


def test_running_out_of_memory_while_restoring_leaves_nothing_of_the_span(model, monkeypatch):
    def fail(*_, **__):
        raise MemoryError

    context, (_, span, _) = context_of(model, PREFIX, SECRET, SUFFIX, checkpoint_bytes=0)
    held = buffers(context)
    with monkeypatch.context() as patch:
        patch.setattr("torch.Tensor.new_zeros", fail)
        with pytest.raises(MemoryError) as error:
            context.erase(span)
        assert "do not erase it again" in error.value.__notes__[0]
        assert all(map(is_wiped, held))
        assert context.ids == PREFIX + SUFFIX
        for use in (lambda: context.cache, lambda: context.score([3]), context.generate):
            with pytest.raises(MemoryError):
                use()
    assert bits(context) == bits(context_of(model, PREFIX, SUFFIX)[0])


@pytest.mark.parametrize("call", [lambda c: c.generate(4), lambda c: c.score(SECRET + SUFFIX)])
def test_a_failed_reply_or_score_leaves_the_context_as_it_was(model, call):
    def fail(*_):
        raise MemoryError

    context, _ = context_of(model, PREFIX, SUFFIX, private=[1])
    before, handles = bits(context), context.handles
    with model.lm_head.register_forward_hook(fail), pytest.raises(MemoryError):
        call(context)
    assert (bits(context), context.handles) == (before, handles)
