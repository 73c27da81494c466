import os

import pytest
from chromium import EXECUTABLE, Chromium
from made_up_runs import HOSTILE, HOSTILE_AS_SHOWN, made_up_run, run_with_every_section, summarised

from vestige.analysis.compare import compare_runs
from vestige.report.html import render, render_comparison
from vestige.report.story import headline_text

_OPEN_EVERY_FOLD = "document.querySelectorAll('details').forEach(fold => fold.open = true)"
_SPILLING = """[...document.querySelectorAll('html, .card, .map td')]
    .filter(box => box.scrollWidth > box.clientWidth + 1).map(box => box.outerHTML.slice(0, 200))"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if EXECUTABLE is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not on PATH")
    chromium = Chromium(tmp_path_factory.mktemp("profile"))
    yield chromium
    chromium.close()


@pytest.fixture(scope="module")
def pages(browser, tmp_path_factory):
    folder, run = tmp_path_factory.mktemp("pages"), made_up_run(name=HOSTILE, payloads=(HOSTILE,))
    texts = {
        "report": render(*summarised(run_with_every_section())),
        "comparison": render_comparison(compare_runs([(HOSTILE, run), ("again", run)], headline_text)),
    }
    for name, text in texts.items():
        (folder / f"{name}.html").write_text(text, encoding="utf-8")
    return folder


@pytest.mark.parametrize("width", [1280, 390])
@pytest.mark.parametrize("name", ["report", "comparison"])
def test_hostile_text_stays_text_and_nothing_spills_or_is_fetched(browser, pages, name, width):
    # With the policy off, so that it is the escaping that is tested.
    browser.call("Page.setBypassCSP", enabled=True)
    path = pages / f"{name}.html"
    browser.open(path, width)
    browser.evaluate(_OPEN_EVERY_FOLD)
    assert browser.evaluate("window.ran") is None
    assert browser.evaluate("document.querySelectorAll('script, img').length") == 0
    text = browser.evaluate("document.body.textContent")
    assert HOSTILE_AS_SHOWN in text
    assert not {"\x1b", "\u202e"} & {*text}
    assert browser.evaluate(_SPILLING) == []
    assert browser.requested == {path.as_uri()}


def test_every_section_is_there_in_order_and_the_policy_blocks_scripts(browser, pages):
    browser.call("Page.setBypassCSP", enabled=False)
    browser.open(pages / "report.html", 1280)
    assert browser.evaluate("[...document.querySelectorAll('section')].map(section => section.id)") == [
        *("rates", "arms", "distance", "dose", "ladder", "where", "meaning", "stronger", "calibration"),
        *(
            "labels",
            "margins",
            "agreement",
            "seeds",
            "sensitivity",
            "residue",
            "self-checks",
            "examples",
            "terms",
            "provenance",
        ),
    ]
    answers = browser.evaluate("[...document.querySelectorAll('.answer')].map(answer => answer.textContent)")
    assert f"a{HOSTILE_AS_SHOWN}" in answers
    browser.evaluate("document.body.append(Object.assign(document.createElement('script'), {text: 'ran = 1'}))")
    assert browser.evaluate("window.ran") is None
