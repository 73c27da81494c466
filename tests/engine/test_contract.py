"""What holds on every engine. To try your own, add it to `ENGINES`."""

import copy
import sys
from functools import cache, partial

import pytest
import torch
from commands import ROOT
from tiny import build, bundled_tokenizer, random_ids, remembering
from transformers import AutoConfig

import vestige
from vestige.auditing.choice import function_arm
from vestige.auditing.state_checks import StateChecks
from vestige.backends.transformers.batched.runner import BatchedRunner
from vestige.backends.transformers.engine import TransformersEngine
from vestige.checks.subject import Subject
from vestige.core.arm import ARMS
from vestige.core.backend import Sampling
from vestige.core.function import UserFunction
from vestige.core.renderer import Renderer
from vestige.engine.backend import EngineBackend
from vestige.engine.embeddings import poisoning, recorded_calls
from vestige.store.settings import Settings

sys.path += [
    str(ROOT / "examples" / "plugin"),
    *(str(ROOT / "tests" / name) for name in ("mlx_backend", "gguf_backend")),
]


def on_transformers(family):
    return TransformersEngine(build(family, len(bundled_tokenizer())))


def on_mlx(family):
    from mlx_tiny import build

    from vestige.backends.mlx.engine import MlxEngine

    return MlxEngine.load(Settings(), build(family))


def on_llama_cpp(family):
    from gguf_tiny import engine_of

    return engine_of(family)


def of_the_plugin():
    from vestige_example_plugin.gpt2 import Gpt2Engine

    sizes = {"vocab_size": len(bundled_tokenizer()), "n_embd": 32, "n_layer": 2, "n_head": 2}
    return Gpt2Engine(remembering(AutoConfig.for_model("gpt2", **sizes)))


ENGINES = {
    "transformers": (lambda: on_transformers("qwen3_5"), EngineBackend),
    "transformers, sliding window": (lambda: on_transformers("gemma3"), EngineBackend),
    "transformers, batched": (lambda: on_transformers("qwen3_5"), BatchedRunner),
    "mlx": (lambda: on_mlx("qwen3_5"), EngineBackend),
    "mlx, sliding window": (lambda: on_mlx("gemma3_text"), EngineBackend),
    **{
        f"llama.cpp, {family}": (partial(on_llama_cpp, family), EngineBackend)
        for family in ("qwen35", "granitehybrid", "llama", "gemma3")
    },
    "plug-in": (of_the_plugin, EngineBackend),
}
TOKENS, SHAPES = random_ids(40, 0), [(0, 3, 2), (5, 9, 6), (3, 2, 20, 3, 1)]


@cache
def started(name):
    make, kind = ENGINES[name]
    runner = kind(Settings(), Renderer(bundled_tokenizer()), make())
    runner.setup = runner.start([])
    return runner


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.engines] * ("llama.cpp" in name)) for name in ENGINES])
def runner(request):
    return started(request.param)


@pytest.fixture
def engine(runner):
    return runner.engine


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)


def having_read(engine, tokens):
    held = engine.empty()
    engine.extend(held, tokens, 0)
    return held


def failures(runner, redaction, prepare=None):
    arm = ARMS[redaction] if isinstance(redaction, str) else function_arm(UserFunction("own", redaction, prepare))
    *_, sweep = StateChecks(Subject(runner, arm), 256).sweeper.steps(SHAPES, shrink=False)
    return {failure.finding for failure in sweep.failures}


def test_the_self_checks_pass(runner):
    assert len(runner.setup.gates) == 5 and all(check.passed for check in runner.setup.gates)


def test_calls_of_any_size_give_the_logits_of_one_forward_pass(engine):
    held, bounds = engine.empty(), [(0, 1), (1, 25), (25, 26), (26, 40)]
    found = [engine.extend(held, TOKENS[start:stop], start, every=True) for start, stop in bounds]
    assert_close(torch.cat(found), engine.forward(TOKENS))
    assert_close(engine.extend(engine.empty(), TOKENS, 0), engine.forward(TOKENS)[-1:])


def test_a_fork_shares_nothing_that_a_call_changes(engine):
    held = having_read(engine, TOKENS[:30])
    engine.extend(engine.fork(held), [7, 8, 9], 30)
    assert_close(engine.extend(held, TOKENS[30:], 30), engine.forward(TOKENS)[-1:])


def test_the_tensors_are_all_that_the_next_token_reads(engine):
    tensors = engine.tensors(having_read(engine, TOKENS[:30]))
    rebuilt = engine.assemble({slot: tensor.clone() for slot, tensor in tensors.items()}, 30)
    assert tensors.keys() == engine.blank.keys()
    engine.extend(rebuilt, TOKENS[30:31], 30)
    assert_close(engine.extend(rebuilt, TOKENS[31:], 31), engine.forward(TOKENS)[-1:])


def test_the_embedding_hook_sees_each_call_and_only_while_it_is_open(engine):
    with recorded_calls(engine) as calls, poisoning(engine, 6):
        poisoned = engine.extend(engine.empty(), [5, 6, 7], 0)
    assert poisoned.isnan().all() and engine.extend(engine.empty(), [5, 6, 7], 0).isfinite().all()
    assert calls == [[5, 6, 7]]


def test_answers_and_scores_are_those_of_forward_passes(runner, engine, monkeypatch):
    monkeypatch.setattr(runner, "stop_tokens", set)

    def asked(count=1):
        return runner.fork([runner.empty(1)], [0] * count, [TOKENS] * count)

    ((answer, is_finite),) = runner.decode(asked(), 4, None)
    logits = engine.forward(TOKENS + answer)[len(TOKENS) - 1 : -1]
    assert is_finite and len(answer) == 4 and logits.argmax(-1).tolist() == answer
    (reply,) = runner.score(asked(), [[]], [[answer]])
    assert reply.scores == pytest.approx([float(logits.log_softmax(-1)[range(4), answer].sum())], abs=1e-3)
    first, again, other = runner.decode(asked(3), 6, Sampling(5.0, [1, 1, 2]))
    assert first == again != other


def test_the_sweep_tells_right_redactions_from_wrong_ones(runner):
    def restore(request, skipped=0):
        tokens, start = request.input_ids[0].tolist(), request.spans[0].start
        kept = [token for at, token in enumerate(tokens) if at >= start and not any(at in one for one in request.spans)]
        request.cache, request.next_position = request.saved, start
        request.read(kept[skipped:])

    def checkpoint(request):
        return copy.deepcopy(request.cache)

    assert failures(runner, "replay") == failures(runner, restore, checkpoint) == set()
    assert failures(runner, lambda request: restore(request, 1), checkpoint) == {"intact"}
    assert "gone" in failures(runner, "evict")


def test_a_context_erases_bit_for_bit_and_survives_a_save(engine):
    def context_of(*parts):
        context = vestige.Context(engine, bundled_tokenizer())
        return context, [context.append(part) for part in parts]

    (context, handles), (clean, _) = context_of(TOKENS[:20], [9] * 7, TOKENS[20:]), context_of(TOKENS[:20], TOKENS[20:])
    assert context.erase(handles[1]).checkpoint == 20
    assert_close(context.logits, engine.forward(TOKENS)[-1])
    context.save("context.safetensors")
    loaded = vestige.Context.load("context.safetensors", engine, bundled_tokenizer())
    for one in (context, clean, loaded, forked := context.fork()):
        one.generate(3)
    assert all(torch.equal(one.logits, clean.logits) for one in (context, loaded, forked))
    assert_close(context.logits, engine.forward(context.ids)[-1])
    assert context.score([5, 6]) == clean.score([5, 6])
