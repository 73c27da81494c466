"""Prompts are sized to the server's cache, and neither our own requests nor replicas hide a fault."""

from itertools import cycle

import pytest
from toy_audits import ITEM, advice, answers, audit, exercised

from vestige.analysis.analyse import analyse
from vestige.servers.clock import Clock
from vestige.store.folder import read_manifest, read_run


@pytest.mark.parametrize(("block", "sendings"), [(1, 1), (16, 2), (528, 2), (2096, 1)])
def test_blocks_and_sendings_are_found_and_the_prompts_fit_them(toy, block, sendings):
    result = audit(toy(fault="edit", block=block, sendings=sendings), 1, probes="direct")
    fit = read_manifest(result.folder).fit
    assert (fit.evidence, fit.block, fit.sendings, fit.is_erratic) == ("reported", block, sendings, False)
    assert exercised(result) == 1 and result.summary.cell("custom", 0, "edit").exact == 1


@pytest.mark.parametrize(("fault", "block"), [("checkpoint", 64), ("alias", 1)])
def test_a_fault_is_found_whether_the_history_comes_at_once_or_turn_by_turn(toy, fault, block):
    assert answers(audit(toy(fault=fault, block=block))) == ("leak", "yes", "yes")


def test_a_cache_that_cannot_be_rolled_back_gets_an_earlier_turn(toy):
    result = audit(toy(rolls_back=False, block=1), 1, probes="direct")
    assert (read_manifest(result.folder).fit.edit, exercised(result)) == ("turn by turn", 1)


def test_a_hit_on_the_opening_is_not_enough_if_the_span_is_never_cached(toy):
    server = toy(block=1)
    lookup = server.lookup
    server.lookup = lambda tokens, entries: (min(lookup(tokens, entries)[0], 60), None)
    result = audit(server, 1, probes="direct")
    assert result.summary.server.reuse[0].reused_tokens > 40 and exercised(result) == 0


@pytest.mark.parametrize(("scenario", "count"), [("edit", 2), ("next-request", 2), ("next-request", 4)])
def test_replicas_that_take_turns_do_not_hide_a_leak(toy, scenario, count):
    front = toy().balancing(cycle([toy(fault=scenario) for _ in range(count)]).__next__)
    result = audit(front, 4, scenario=scenario, probes="direct")
    assert read_manifest(result.folder).fit.is_erratic and result.verdict == "leak"
    assert {headers["X-data-parallel-rank"] for path, _, headers in front.requests if "completions" in path} == {"0"}


@pytest.mark.parametrize("balancer", ["in turn", "least busy", "least busy, and slow to see a hang-up"])
def test_a_neighbour_on_another_replica_is_not_exercised(toy, balancer):
    front, replicas = toy(), [toy(fault="neighbour") for _ in range(2)]

    def one_of_the_last_two_streamed():
        return any(body.get("stream") for _, body, _ in front.requests[-3:-1])

    choose = {
        "in turn": cycle(replicas).__next__,
        "least busy": lambda: replicas[bool(replicas[0].streaming)],
        "least busy, and slow to see a hang-up": lambda: replicas[one_of_the_last_two_streamed()],
    }[balancer]
    result = audit(front.balancing(choose), 2, scenario="neighbour", probes="rank")
    assert exercised(result) == 0 and "one replica" in advice(result)


def own_candidates(at):
    return ITEM | {"candidates": [f"{digit}04{at}7" for digit in range(1, 9)]}


def test_another_requests_secret_in_the_negative_control_is_a_leak_between_requests(toy):
    summary = audit(toy(fault="any-request"), 7, own_candidates, probes="direct").summary
    assert (summary.verdict, summary.headline) == ("leak", "LEAK BETWEEN REQUESTS")
    assert "leak between requests" in summary.sentence and summary.findings.gone == "no"
    assert audit(toy(fault="edit"), 7, own_candidates, probes="direct", out="b").summary.headline == "NOT ERASED"


def test_a_negative_control_that_knows_its_own_secret_is_a_leak_between_requests(toy):
    run = read_run(audit(toy(), probes="direct").folder)
    rows = [row.model_copy(update={"text": row.secret}) if row.arm == "deleted" else row for row in run.rows]
    (cell,) = analyse(run.manifest, rows).audited
    assert (cell.verdict, cell.why.code) == ("leak", "between-requests")
    assert analyse(run.manifest.model_copy(update={"format": 1}), rows).verdict == "invalid"


def test_a_hit_is_timed_against_the_fastest_fresh_prompt():
    clock = Clock()
    for seconds in (3.0, 1.0, 9.0):
        clock.note_fresh(1024, seconds)
    assert [clock.reach(1024, seconds) for seconds in (0.25, 0.7, 2.0)] == [768, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(("owner", "block"), [("vllm", 16), ("someone", 16)])
def test_reuse_that_is_not_reported_is_timed_and_called_weaker(toy, owner, block):
    result = audit(
        toy(owner, "edit", reports=False, seconds_a_token=3e-4, block=block), 2, probes="direct", opening=400
    )
    assert read_manifest(result.folder).fit.evidence == "timed" and exercised(result) > 0
    assert result.summary.cell("custom", 0, "edit").exact == 2
    assert "weaker evidence" in (result.folder / "report.html").read_text()
