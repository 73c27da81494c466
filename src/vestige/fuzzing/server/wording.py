"""A server's faults in words, and as a timeline."""

from vestige.fuzzing.records import Moment, Stretch
from vestige.fuzzing.script import Script
from vestige.fuzzing.server import checking
from vestige.fuzzing.server.checking import Suspicion
from vestige.fuzzing.server.features import AT_REST

LEAKS = "Changing text that the prompt does not hold changes them, so that text leaks."
LASTS = "The server has not recovered, so the run stopped, and this script is neither confirmed nor shrunk."
CHANGED = "after this script, a fixed prompt gets other scores than before, even without the cache."
CHECKPOINTS = "llama-server's context checkpoints outlive a restore: run it with --ctx-checkpoints 0."


def cause(found: Suspicion) -> str:
    call, response = found.call, found.call.response
    step, at = f"step {call.index + 1}", found.positions[0]
    apart = f"{found.gap:.2g} nats (rounding: up to {found.tolerance:.2g})"
    reused = f"reused {response.reused} of {response.prompt_tokens} tokens"
    history = f" It {reused}." if response.reused is not None else ""
    again = "without the cache" if not found.calls[-1].response.reach else "sent again"
    asked = step if call.name.startswith("answer") else f"the prompt of {step}, sent again under a new salt,"
    text = {
        checking.WARM: f"the scores of {step} differ by {apart} from those of the same prompt {again}.{history}",
        checking.TEXT: f"{step} gets another greedy answer than the same prompt {again}.{history}",
        checking.DECODED: f"after {at} decoded tokens, {step} is {apart} from a prefill of the same text.",
        checking.TWINS: f"the scores of {step} move by {apart} with text that its prompt does not hold.",
        checking.SALTS: f"{asked} {reused}, which only a request under another cache_salt had sent.",
        checking.ADAPTERS: f"{step} {reused}, which only a request under another LoRA adapter had sent.",
        checking.FORGOTTEN: f"{step} {reused}, which only a forgotten chat had sent.",
        checking.LOST_HITS: f"{step} {reused}, and at least {found.tolerance:.0f} if no other chat is forgotten.",
        AT_REST: f"after forget, {found.error} of the cache's memory still depend on text that was forgotten.",
        checking.NAN: f"the log-probabilities are NaN, at or after {step}.",
        checking.COLLAPSE: found.error or f"the answer of {step} collapsed: all tokens score alike, or one is stuck.",
        checking.CRASH: f"the server failed, at or after {step}: {found.error}.",
    }[found.check]
    return text[0].upper() + text[1:]


def timeline(script: Script, found: Suspicion) -> list[Moment]:
    rows, holds = [], dict[int, list[Stretch]]()
    for index, step in enumerate(script.steps):
        call = next((call for call in found.calls if call.index == index and call.step == step), None)
        if call and call.pieces:
            holds = holds | {step.seq: [Stretch(step=one.step + 1, count=len(one.tokens)) for one in call.pieces]}
        arguments = ", ".join(f"{name}={value}" for name, value in step.args.items())
        is_of_chat = step.op not in ("together", "erase", "flush", "flood")
        note = found.check if index == found.call.index else ""
        rows.append(Moment(call=f"{step.op}({arguments})", seqs=[step.seq] * is_of_chat, note=note, holds=holds))
    return rows
