"""What is said about a server: how it was measured, each scenario's outcome, and what to do on its engine."""

from collections.abc import Iterator

from vestige.analysis.crosstalk import BETWEEN_REQUESTS
from vestige.report import reasons
from vestige.report.text import capitalised
from vestige.store.records import Manifest, ServerFit
from vestige.store.summary import ServerFindings, Summary

_ENGINES = {"llama": "llama-server", "vllm": "vLLM", "sglang": "SGLang"}
"""By adapter, for a run that was stored without a fit."""
_ANY = ""

_NO_REUSE = {
    "llama-server": "Run llama-server without --cache-reuse and n_cache_reuse, so that it reads the rest again",
    "vLLM": "Run vLLM with --no-enable-prefix-caching, or send a new cache_salt after each edit",
    "SGLang": "Run SGLang with --disable-radix-cache, or send a new cache_salt after each edit",
    "Ollama": "After an edit, run `ollama stop MODEL` or send keep_alive: 0 to /api/chat, which drops its cache",
    "mlx-lm": "Run mlx_lm.server with --prompt-cache-size 0",
    _ANY: "Turn off the server's cache features one at a time",
}
_ONE_AT_A_TIME = {
    "llama-server": "Run llama-server with -np 1",
    "vLLM": "Run vLLM with --max-num-seqs 1",
    "SGLang": "Run SGLang with --max-running-requests 1",
    "Ollama": "Set OLLAMA_NUM_PARALLEL=1",
    "mlx-lm": "Run mlx_lm.server with --decode-concurrency 1 and --prompt-concurrency 1",
    _ANY: "Have the server answer one request at a time",
}
_CURES = {
    "edit": _NO_REUSE,
    "neighbour": _ONE_AT_A_TIME,
    "next-request": {_ANY: "Give each user a server of their own until the engine is fixed"},
    "restore": {_ANY: "Run llama-server with --ctx-checkpoints 0, since its checkpoints outlive a restore"},
    "draft": {_ANY: "Choose a --spec-type whose table lasts for one request, such as ngram-simple"},
    "shift": {_ANY: "Run llama-server without --context-shift, so that it reads the rest again"},
    "flush": {_ANY: "Restart the server instead of flushing it"},
}
_CACHE_ON = {
    "llama-server": "Look for --no-cache-prompt, or cache_prompt in the request fields.",
    "vLLM": "vLLM needs --enable-prefix-caching, and --enable-prompt-tokens-details to report hits.",
    "SGLang": "SGLang needs its radix cache, and --enable-cache-report to report hits on the chat endpoint.",
    "Ollama": "Newer Ollama releases report hits. On older ones, keep it idle and its context above 2,400 tokens.",
    "mlx-lm": "mlx_lm.server needs a --prompt-cache-size above 0.",
    _ANY: "Its cache may be off, or its blocks longer than its context.",
}
_WHY_IDLE = {
    "edit": "The span was not seen in the cache, or the edited history reused nothing. Other traffic may evict them.",
    "next-request": "The span was not seen in the cache. Other traffic may evict it.",
    "neighbour": "The neighbour ended before the probe did: the server may run one request at a time.",
    "restore": "The span was not seen in the cache, or the restored slot was not reused.",
    "draft": "The span was not seen in the cache. Other traffic may evict it.",
    "shift": "The server did not reuse the shifted context: it may run without --context-shift.",
    "flush": "The span was not seen in the cache even without a flush.",
}
_REPLICAS = "Requests seem to reach several replicas or data-parallel ranks. Audit one replica, by its own address."
_SENT = {
    "as the last turn": "once, and the server reuses what follows the span",
    "at once": "at once",
    "branched": "at once, in two branches",
    "system turn": "at once, behind a system turn",
    "turn by turn": "turn by turn",
}
_SLOT_ALONE = "That covers the slot, not the server's other caches."
SLOT_EXPOSURE = "Nobody, from this slot. The server's other caches may still hold the span."


def leaks_between_requests(summary: Summary) -> bool:
    return any(cell.why and cell.why.code == BETWEEN_REQUESTS for cell in summary.audited)


def reaches_other_users(summary: Summary) -> bool:
    return summary.redaction in ("next-request", "neighbour", "draft") or leaks_between_requests(summary)


def headline(summary: Summary) -> tuple[str, str] | None:
    """Those that only a server can get, with their tone."""
    if leaks_between_requests(summary):
        return "LEAK BETWEEN REQUESTS", "bad"
    if summary.cache_changes_answers and summary.findings.gone != "no":
        return "THE CACHE CHANGES ANSWERS", "bad"
    if summary.server and summary.findings.gone == "yes" and summary.findings.intact != "no":
        return "GONE FROM THE SLOT", "good"
    return None


def _gone_text(summary: Summary, found: ServerFindings) -> str | None:
    slots = capitalised(reasons.sentence(found.slots)) + "."
    if summary.findings.gone == "no":
        if summary.echoes:
            return None
        if found.slots and found.slots.code in ("slots-differ", "cut-back-differs"):
            return slots
        return "The server's scores still depend on the deleted text." if found.depends.answer == "yes" else None
    if summary.findings.gone == "yes":
        return f"Two contexts that differ only in the secret leave byte-identical saved slots. {_SLOT_ALONE}"
    if proven := [one.scenario for one in summary.scenarios if one.gone == "yes"]:
        return f"Saved slots show it gone after {', '.join(proven)} only. {_SLOT_ALONE}"
    if found.slots and found.slots.code == "slots-same" and found.cached.answer != "not seen":
        still = "is still" if found.cached.answer == "yes" else "may still be"
        return f"It is gone from the slot, but the span {still} cached: {reasons.sentence(found.cached.why)}."
    if found.slots:
        return f"{slots} {_SLOT_ALONE}"
    can_save = found.kind == "llama" and found.scenario not in ("neighbour", "draft")
    return "A server's state cannot be seen from outside." + " --slot-dir compares saved slots." * can_save


def _intact_text(summary: Summary) -> str | None:
    wanted = {"no": "yes", "yes": "not seen", "unknown": "unknown"}[summary.findings.intact]
    for found in summary.every_scenario:
        if (cold := found.differs_from_cold) and cold.answer == wanted:
            return f"After {found.scenario}, {reasons.sentence(cold.why)}."
    return None if wanted == "yes" else "Warm answers were not compared with cold ones: that takes log-probabilities."


def finding_texts(summary: Summary) -> dict[str, str]:
    """By finding, where a server's text is not that of a model in this process."""
    if not summary.server:
        return {}
    texts = {"gone": _gone_text(summary, summary.server), "intact": _intact_text(summary)}
    return {name: text for name, text in texts.items() if text} | {"readable": "A server's cache is not read."}


def _for_engine(texts: dict[str, str], found: ServerFindings, fit: ServerFit | None) -> str:
    return texts.get(fit.engine if fit else _ENGINES.get(found.kind, _ANY), texts[_ANY])


def _why_idle(found: ServerFindings, fit: ServerFit | None) -> str:
    if fit and fit.evidence == "none" and found.scenario != "shift":
        return f"No prompt was seen to be reused. {_for_engine(_CACHE_ON, found, fit)}"
    if fit and (fit.is_erratic or (found.scenario == "neighbour" and fit.overlaps and not fit.overlaps_on_one_cache)):
        return _REPLICAS
    return _WHY_IDLE[found.scenario]


def _scenario_advice(found: ServerFindings, fit: ServerFit | None, *, crosstalk: bool) -> Iterator[str]:
    if found.gone == "no":
        cure = _for_engine(_CURES["next-request" if crosstalk else found.scenario], found, fit)
        yield f"{cure}; then audit again."
    elif found.differs_from_cold and found.differs_from_cold.answer == "yes":
        cure = _for_engine(_CURES[found.scenario], found, fit)
        yield f"{cure}. `vestige fuzz --server` finds the fewest requests that show it."
    elif idle := [use for use in found.reuse if use.is_idle]:
        counted = f"{len(idle)} of {len(found.reuse)} cells"
        yield f"The path under audit was not exercised in {counted}. {_why_idle(found, fit)}"
    if (found.scenario == "flush" or found.slots) and found.cached.answer == "yes" and found.kind == "llama":
        yield "llama-server keeps old chats in other slots, and in a prompt cache in RAM that --cache-ram 0 turns off."


def add_wording(summary: Summary, manifest: Manifest) -> None:
    """Each scenario's findings as sentences, and advice for the engine."""
    if not summary.server:
        return
    crosstalk, lines = leaks_between_requests(summary), []
    for found in summary.every_scenario:
        for finding in filter(None, (found.depends, found.recovered, found.cached, found.differs_from_cold)):
            finding.detail = reasons.sentence(finding.why)
        name = f"{found.scenario}: " * (bool(summary.scenarios) and not crosstalk)
        lines += [name + line for line in _scenario_advice(found, manifest.fit, crosstalk=crosstalk)]
    if manifest.study.require == "erased" and not summary.server.slots and summary.findings.gone != "no":
        lines.append("A server's state is hidden, so only llama-server with --slot-dir can meet --require erased.")
    if summary.findings.gone == "yes" and not summary.server.differs_from_cold:
        lines.append("Equal slot files say nothing of the server's checkpoints or prompt cache. Audit again.")
    summary.advice += dict.fromkeys(lines)


def _fit_text(fit: ServerFit, *, edits: bool) -> str:
    name = fit.engine or "The server"
    if fit.evidence == "none":
        return f"{name} was not seen to reuse any prompt."
    after = f"after {fit.sendings} sending{'s' * (fit.sendings > 1)}"
    sent = f" The history of an edit is sent {_SENT[fit.edit]}." * edits
    if fit.evidence == "timed":
        return (
            f"{name} caches a prompt {after}, and does not report reuse. Hits are told from the time to first token "
            f"against a fresh prompt, which is weaker evidence.{sent}"
        )
    blocks = f"in blocks of {fit.block:,} tokens" if fit.block > 1 else "token by token"
    return f"{name} caches a prompt {blocks} {after}, and reports reuse.{sent}"


def details(summary: Summary, manifest: Manifest) -> Iterator[tuple[str, str]]:
    """Headings and sentences."""
    if manifest.fit:
        yield "Server", _fit_text(manifest.fit, edits="edit" in manifest.arms)
    if (server := summary.server) and not summary.scenarios:
        yield "Scores", f"Do they depend on the span? {server.depends.answer.capitalize()}: {server.depends.detail}."
        yield "Cached", f"Is the span still cached? {server.cached.answer.capitalize()}: {server.cached.detail}."
        for use in server.reuse:
            reused = "an unknown number" if use.reused_tokens is None else f"{use.reused_tokens:.0f}"
            taken = f"path exercised in {use.exercised} of {use.probes} probes"
            yield "Reused", f"{use.payload} at {use.distance}: {reused} of {use.prompt_tokens:.0f} tokens; {taken}."


def scenario_table(summary: Summary) -> tuple[list[str], list[list[str]]]:
    def line(found: ServerFindings) -> list[str]:
        exercised = f"{sum(use.exercised for use in found.reuse)}/{sum(use.probes for use in found.reuse)}"
        gone = "yes, from the slot" if found.gone == "yes" else found.gone
        spoken = found.recovered.answer + " (bounded)" * (found.verdict == "bounded")
        return [found.scenario, exercised, gone, found.depends.answer, spoken]

    return ["scenario", "exercised", "gone", "scores depend", "spoken"], list(map(line, summary.scenarios))
