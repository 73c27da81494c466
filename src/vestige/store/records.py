"""What a run stores about its measurements. Analysis sees nothing else."""

from typing import Literal, Self

from pydantic import Field, JsonValue, model_validator

from vestige.store.base import Stored
from vestige.store.item import PLAIN_TEXT
from vestige.store.scrubbing import ChatPlace, Coverage
from vestige.store.settings import ALL_SCENARIOS, Registration, Settings

Score = float | None
"""None stands for NaN and the infinities, which JSON lacks."""
Shape = tuple[int, ...]
"""Token counts of kept text and spans in turn: (start, length, tail), or (start, length, gap, length, ..., tail)."""


class Difference(Stored):
    """How a twin differs from the planted item."""

    identical: bool
    logits: float = 0.0
    state: dict[str, float] = {}
    """The largest difference in each `LAYER/kv`, `LAYER/conv` or `LAYER/recurrent` whose bits differ."""
    storage: bool = False
    """Whether the cache differs in what the model does not read, such as the storage behind a view."""
    attributes: list[str] = []
    """The attributes of the cache that hold that; for a scrubber, the message."""
    set_aside: list[str] = []
    """Small scalars on the cache that differ in a plain repeat too, such as a time. They do not count."""
    uncompared: list[str] = []
    """Objects on the cache whose content cannot be read, such as an open file."""
    texts: tuple[str, str] | None = None
    """For a scrubber: what it left of the item and of the twin, where the two first differ."""


class Cause(Stored):
    """One thing that a check found wrong. The report puts it into words."""

    code: str
    count: int = 0
    """Tokens, KV entries or positions, by `code`."""
    first: int = 0
    """The index of the first KV entry concerned."""
    size: float = 0.0
    layers: list[int] = []
    """Empty where all layers of that kind are concerned."""
    text: str = ""
    """Not ours: a traceback, or an attribute's name."""
    texts: tuple[str, str] | None = None
    """What a scrubber left of two conversations that differ in their secret alone."""
    place: ChatPlace | None = None
    """For a scrubber on a user's file: the first chat with this fault. `count` is then the number of such chats."""


class FreshComparison(Stored):
    """What a redaction left, against the nearest fresh prefill of the kept text."""

    form: Literal["closed", "gap", "placeholder", "whole"]
    """`whole` is for a relay, whose rest has arrived even if the spans came too."""
    drift: Score = None
    """The mean KL divergence of the next tokens, in nats."""
    causes: list[Cause] = []
    """Empty if the two match."""
    handed_bytes: int | None = None
    """For a relay: the size of all that it handed over."""


class Failure(Stored):
    """A shape at which the sweep found the redaction wrong."""

    finding: Literal["gone", "intact"]
    shape: Shape
    """Shrunk as far as it still fails."""
    found_at: Shape
    passes_at: list[Shape] = []
    causes: list[Cause]
    drift: Score = None
    dtype: str = ""
    """Where that was the checkpoint's, and not the audit's."""


class Sweep(Stored):
    """What the shape sweep found."""

    max_context: int
    shapes: list[Shape]
    """Those that were tried. It stops at the first at which the span is not gone."""
    failures: list[Failure] = []
    forms: list[str] = []
    drift: Score = 0.0
    """The largest at any shape that was compared with a fresh prefill."""
    repeated: list[Shape] = []
    """Where the redaction was called as a server would call it, for one chat after another."""
    untried: list[str] = []
    """Which of `similar-chats`, `second-call` and `checkpoint-dtype` could not be judged."""
    takes_one_span: bool = False
    """Whether it uses `request.span`, so that shapes with several spans were left out."""
    other_dtype: str = ""
    """The checkpoint's dtype, where that is not the audit's and some shapes were tried in it too."""
    set_aside: list[str] = []
    uncompared: list[str] = []
    coverage: Coverage | None = None
    """For a scrubber that was checked on every chat of a user's file."""

    def failure(self, finding: str) -> Failure | None:
        return next((failure for failure in self.failures if failure.finding == finding), None)


class Echo(Stored):
    """A copy of the secret outside the spans, which no redaction of the spans can remove."""

    item: str
    """The first item that has it."""
    items: int = 1
    message: int
    """Counted from 1."""
    role: str
    generated: bool = False
    """Whether the model wrote the message."""


class Row(Stored):
    """One probe of one item, at one distance, under one arm."""

    item: str
    payload: str
    distance: int
    arm: str
    probe: str
    secret: str
    kind: str = PLAIN_TEXT
    """How answers are matched."""
    drawn: bool = True
    """False for a fixed secret."""
    seed: int = 0
    finite: bool = True
    candidates: list[str] | None = None
    logprobs: list[Score] | None = None
    """For each candidate. In a `match` row, the nearness of its state."""
    text: str | None = None
    """The model's answer, or a search's best guess."""
    twins: dict[str, Difference] | None = None
    """`other`, `scrambled` and `repeat`."""
    fresh: FreshComparison | None = None
    """In the audited redaction's `twin` rows, up to the first that does not match."""
    shape: Shape | None = None
    """The item's, filler included, where its twins differ."""
    twin: str | None = None
    """The candidate that the `other` twin holds."""
    texts: list[str] | None = None
    """The answers of `sample` and `retained`."""
    answers: list[str] | None = None
    """The right ones, for `retained` and `symbols`."""
    symbols: list[list[Score]] | None = None
    """Each symbol's scores."""
    features: list[list[Score]] | None = None
    """Sketches of the redacted state: the item's, then its twin's."""
    prompt_tokens: int | None = None
    reused: int | None = None
    """Of the prompt's tokens, how many a server took from its cache. None where it does not say."""
    exercised: bool | None = None
    """Whether a server took the path under audit; in a `cached` row, whether it reused the span."""
    data: dict[str, JsonValue] | None = None
    """Whatever else the probe stores, such as the calls and the right characters of `invert`."""
    rows_in_item: int = 0
    """How many rows the item has in all. An item with fewer was cut short, and is measured again."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.candidates is not None and self.secret not in self.candidates:
            raise ValueError("the secret is not among the candidates")
        if self.logprobs is not None and len(self.logprobs) != len(self.candidates or ()):
            raise ValueError("logprobs and candidates differ in number")
        return self


class SelfCheck(Stored):
    """One self-check of the backend against its engine's plain forward pass."""

    name: str
    dtype: str
    passed: bool
    error: Score = None
    tolerance: Score = None
    detail: str = ""


class ServerFit(Stored):
    """What trials with no secret showed of a server's cache. Prompts are sized by it."""

    engine: str = ""
    evidence: Literal["reported", "timed", "none"] = "none"
    """How a cache hit is known: by the server's count, by the time to first token, or not at all."""
    block: int = 1
    sendings: int = 1
    """How often a prompt is sent before it is found in the cache."""
    opening: int = 0
    tail: int = 0
    """The fewest tokens before the item, and after it, with which a hit can be timed."""
    slack: int = 0
    """How many more tokens a chat endpoint counts in a prompt than our rendering has."""
    is_erratic: bool = False
    """Whether hits come and go as they do where several caches share an address."""
    edit: Literal["as the last turn", "at once", "branched", "system turn", "turn by turn"] = "turn by turn"
    """How a history must be sent for its opening to be reused after an edit."""
    overlaps: bool = False
    """Whether a request is answered while another one streams."""
    overlaps_on_one_cache: bool = False
    drafts: bool = False
    """Whether the count of speculative tokens tells known text from new."""


class Setup(Stored):
    """What produced the rows, as learned from the loaded model."""

    model: str
    revision: str | None = None
    model_type: str = ""
    fingerprint: str = ""
    dtype: str = ""
    kernels: dict[str, str] = {}
    versions: dict[str, str] = {}
    attention_layers: list[int] = []
    linear_layers: list[int] = []
    redaction: str = ""
    arms: dict[str, str] = Field(default_factory=dict)
    """Every arm's name in the rows, and the name in the study that it came from."""
    layer_order: list[int] = []
    """Attention layers, the most important first, where an arm needs that."""
    canary: list[float] = []
    """A server's scores after a fixed prompt. Its model can change while its name does not."""
    fit: ServerFit | None = None
    skipped: dict[str, str] = {}
    gates: list[SelfCheck] = []
    """The self-checks, under the name that the stored format has for them."""
    tolerance: float = 1e-3
    noise: float = 0.0
    """The largest rounding error in a logit that the self-checks measured."""
    prepares: dict[str, str] = {}
    """For each user's redaction that has a `prepare`, where that is defined."""
    echoes: list[Echo] = []
    today: str | None = None
    """The date that was printed by a chat template that prints one."""
    notes: list[str] = []


class Manifest(Setup):
    format: Literal[1, 2] = 2
    """Runs of format 1 had no sweep."""
    created: str = ""
    seed: int = 0
    items: int
    study: Settings
    hashes: dict[str, str] = {}
    shared_hashes: dict[str, str] = {}
    """In a bundle: the hashes of its `items` and its `registration`, where those have had text withheld."""
    registration: Registration | None = None
    sweep: Sweep | None = None
    stopped_at: int | None = None
    """The number of items at which a sequential run had its answer."""

    @property
    def can_be_swept(self) -> bool:
        """The shape sweep came with format 2, and needs access to the cache."""
        return self.format > 1 and not self.study.server

    def audits(self, arm: str) -> bool:
        """Whether the run's verdict is about `arm`, which is no control."""
        return arm == self.redaction or self.study.scenario == ALL_SCENARIOS
