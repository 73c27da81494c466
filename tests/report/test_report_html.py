import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import matplotlib
import pytest
from made_up_runs import made_up_run, summarised

from vestige.analysis.compare import compare_runs
from vestige.report import charts, numbers, residue_map
from vestige.report.html import render, render_comparison
from vestige.report.story import headline_text
from vestige.store.settings import Rules


def page_of(**settings):
    return render(*summarised(made_up_run(**settings)))


def body(page):
    return page.partition("<body>")[2]


def section(page, name):
    return re.search(f'<section id="{name}">.*?</section>', page, re.S)[0]


def test_a_plain_run_has_only_the_sections_it_has_data_for():
    page = page_of(leaking=["evict"])
    assert "<h1>NOT ERASED</h1>" in page
    assert "<b>12</b>/12" in section(page, "rates")
    assert re.findall(r'<section id="([\w-]+)"', page) == [
        *("rates", "stronger", "labels", "margins", "residue", "self-checks", "examples", "terms", "provenance")
    ]
    assert "post-data" not in body(page)


def test_bounded_never_reads_as_safe():
    run = made_up_run(n=120, probes=("direct", "rank"))
    without_twins = replace(run, rows=[row for row in run.rows if row.probe != "twin"])
    for one, headline in ((run, "NOT ERASED"), (without_twins, "NO LEAK SEEN, ERASURE NOT PROVEN")):
        page = render(*summarised(one))
        assert f"<h1>{headline}</h1>" in page and "not evidence that the secret is gone" in page
        assert "safe" not in body(page).lower()


def test_only_the_probe_that_failed_its_positive_control_is_marked():
    rows = re.findall(r"<tr>.*?</tr>", section(page_of(), "rates"), re.S)
    assert {re.search(r"<td>([\w-]+) <span", row)[1] for row in rows if "control failed" in row} == {"indirect"}


def test_a_partial_run_shows_no_verdict():
    run = made_up_run(leaking=["evict", "mask"], arms=("mask",))
    run = replace(run, manifest=run.manifest.model_copy(update={"items": run.manifest.items + 1}))
    page = render(*summarised(run))
    assert "<h1>UNFINISHED</h1>" in page
    assert not re.search(">(leak|erased|bounded|inconclusive)<", page)
    compared = render_comparison(compare_runs([("one", run), ("two", run)], headline_text))
    assert "UNFINISHED" in compared
    assert ">leak<" not in compared


def test_a_run_without_rows_still_has_a_report():
    run = made_up_run()
    run.rows.clear()
    assert "0 of 12" in render(*summarised(run))


def test_scores_that_are_not_finite_read_as_invalid():
    run = made_up_run(arms=("mask", "mask:1", "conv-only"), distances=(0, 1, 2), leave_out=("pin-0",))
    run.rows[:] = [row.model_copy(update={"finite": row.arm not in ("evict", "mask:1")}) for row in run.rows]
    page = render(*summarised(run))
    assert "<h1>INVALID</h1>" in page and "<h1>ERASED" not in page
    assert "NaN or infinite" in section(page, "rates")


def test_a_distance_added_later_is_labelled_wherever_it_appears():
    summary, manifest = summarised(
        made_up_run(distances=(0, 8, 16), arms=("mask",), rules=Rules(), registered={"distances": (0, 8)})
    )
    page = render(summary, manifest)
    for name in (
        "rates",
        "arms",
        "distance",
        "stronger",
        "labels",
        "margins",
        "agreement",
        "residue",
        "examples",
    ):
        assert "post-data" in section(page, name), name
    assert ["post-data" in line for line in re.findall(r"<summary>pin, mask.*?</summary>", page, re.S)] == [
        *(False, False, True)
    ]
    assert {point.x for chart in charts.distance(summary) for point in chart.points if point.post_data} == {16}


def test_the_dose_curve_runs_from_visible_to_mask():
    summary, _ = summarised(made_up_run(arms=("mask", "mask:1"), leaking=["mask:1"]))
    rates, _ = charts.dose(summary)
    assert sorted((point.x, point.y.mean) for point in rates.points) == [(0, 1), (1, 1), (4, 0.25)]


def test_plots_repeat_exactly_and_share_no_ids():
    summary, manifest = summarised(made_up_run(distances=(0, 8, 16)))
    page = render(summary, manifest)
    with matplotlib.rc_context({"axes.facecolor": "black", "text.usetex": True}):
        assert render(summary, manifest) == page
    ids = re.findall(r' id="([^"]+)"', page)
    assert page.count("<svg") == 2
    assert len(ids) == len(set(ids))
    assert set(re.findall(r'(?:href="|url\()#([^")]+)', page)) <= set(ids)


def test_the_map_tells_identical_state_from_absent_state():
    summary, manifest = summarised(made_up_run(layers=4))
    found = residue_map.maps(summary, manifest)[0]
    assert found.kinds == {"kv": {1, 3}, "recurrent": {0, 2}}
    assert found.sizes == {(1, "kv"): 1, (2, "recurrent"): 0.1, (3, "kv"): 0.01}
    assert '<td class="same">=</td><td></td><td class="shade3">0.1</td>' in render(summary, manifest)


def test_a_server_report_has_three_findings_and_names_no_state():
    page = page_of(server="http://127.0.0.1:1/private", tokenizer="x", probes=("direct", "rank"), leaking=["edit"])
    assert re.findall('class="finding">([^<]+)', page) == ["yes", "yes", "unknown"]
    assert "not reported" in section(page, "reuse")
    for absent in ('id="self-checks"', 'id="residue"', "/private", "recurrent"):
        assert absent not in body(page)


@pytest.mark.parametrize(
    ("share", "written"), [(0, "0%"), (1e-9, "<0.1%"), (0.0625, "6.2%"), (0.9999, ">99.9%"), (1, "100%")]
)
def test_only_none_and_all_are_rounded_to_the_ends(share, written):
    assert numbers.percent(share) == written


def test_a_report_without_curves_imports_neither_torch_nor_matplotlib():
    script = (
        f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n"
        "from made_up_runs import *; from vestige.report.html import render\n"
        "render(*summarised(made_up_run(distances=(0, 256))))\n"
        "assert not {'torch', 'matplotlib'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
