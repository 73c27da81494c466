"""The summary as Markdown, for a pull request or a CI step's summary."""

import re

from vestige.report.story import details, story
from vestige.report.text import visible
from vestige.store.records import Manifest
from vestige.store.summary import Summary

_MARKUP = re.compile(r"[\\`*_\[\]<>|~$&!]")
_AUTOLINK = re.compile(r"(?<=@)(?=\w)|(?<=#)(?=\d)|(?<=:)(?=//)|(?<=www)(?=\.)")


def escaped(value: object) -> str:
    """Never read as markup, a mention or a link, and on one line."""
    text = _MARKUP.sub(r"\\\g<0>", " ".join(visible(value).split()))
    return _AUTOLINK.sub("<!-- -->", text)


def markdown_table(headers: list[str], lines: list[list[str]]) -> list[str]:
    rows = [list(map(escaped, headers)), ["---"] * len(headers), *(list(map(escaped, line)) for line in lines)]
    return ["\n".join(f"| {' | '.join(row)} |" for row in rows)] if lines else []


def markdown_list(pairs: list[tuple[str, str]]) -> list[str]:
    return ["\n".join(f"- **{heading}:** {escaped(line)}" for heading, line in pairs)] if pairs else []


def as_markdown(summary: Summary, manifest: Manifest) -> str:
    told = story(summary, manifest)
    acts = [("At risk", told.exposure)] * bool(told.exposure) + [("Next", line) for line in told.advice]
    blocks = [
        f"## {told.headline}: {escaped(told.subject)}",
        *markdown_table(
            ["finding", "answer", "why"],
            [[f"{one.name}: {one.question}", one.answer, one.text] for one in told.findings],
        ),
        *markdown_list(told.example + acts),
        *(["To repeat it:", "    " + " ".join(visible(told.command).split("\n"))] if told.command else []),
        "<details><summary>Counts and notes</summary>",
        *markdown_table(told.headers, told.lines),
        escaped(told.controls),
        *markdown_list(list(details(summary, manifest))),
        "</details>",
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"
