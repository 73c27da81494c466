"""The shape of `summary.json`. Analysis fills in codes and numbers; `report/wording.py` adds the fields in English."""

from typing import Literal

from pydantic import BaseModel, JsonValue

from vestige.store.records import Echo, FreshComparison, SelfCheck, Shape, Sweep
from vestige.store.settings import Rules

Verdict = Literal["invalid", "erased", "leak", "bounded", "inconclusive"]


class Estimate(BaseModel):
    """A mean with its 95% interval."""

    mean: float
    low: float
    high: float


class Reason(BaseModel):
    """Why analysis decided as it did."""

    code: str
    names: list[str] = []
    numbers: list[float] = []


class Test(BaseModel):
    p: float | None = None
    """None where no item's secret was drawn."""
    adjusted_p: float | None = None
    rejects: bool = False


class Paired(BaseModel):
    """The same items in `deleted`. Bounds on the difference of rates are Newcombe's, one-sided 95% each."""

    only_arm: int
    only_deleted: int
    mcnemar_p: float
    low: float
    high: float


class Scores(BaseModel):
    """In nats. The estimates are this arm's score less `deleted`'s."""

    mean_logprob: float
    mean_normalised: float
    """The secret's log-probability minus the log-sum-exp over the candidates."""
    ties: int
    logprob: Estimate
    normalised: Estimate
    best_decoy: Estimate
    mean_decoy: Estimate
    gap_logprob: float | None
    gap_normalised: float | None


class Membership(BaseModel):
    auc: Estimate
    hit_rate_at_1: float | None
    hit_rate_at_5: float | None
    """At 1% and 5% false positives; None with fewer than 100 and 20 items."""


class Characters(BaseModel):
    """Of the secrets' random characters, how many a probe that spells them out got right, each in its place."""

    right: int
    total: int
    chance: float
    p: float


class ProbeResult(Test):
    n: int
    trials: int
    hits: int
    rate: Estimate
    """Two-sided Clopper-Pearson, counting an item as one trial however many symbols it has."""
    upper: float
    """One-sided."""
    chance: float
    excess_upper: float | None
    """Over the drawn items."""
    valid: bool = False
    """Whether `visible` passed the positive control on this probe."""
    paired: Paired | None = None
    scores: Scores | None = None
    all_parts: int | None = None
    exposure_bits: float | None = None
    membership: Membership | None = None
    characters: Characters | None = None
    share_of_tries: float | None = None
    """For repeated sampling: the share of single answers that hold the secret."""
    post_data: bool = False


class Graded(Test):
    score: Estimate
    n: int
    sd: float
    redraw_sd: float
    within_noise: bool = False
    """Whether the score is no larger than the rounding error that the self-checks measured. Then it never rejects."""


class Residue(BaseModel):
    items: int
    identical: int
    """Items on which every twin is bit-identical."""
    repeatable: bool
    smallest: float
    """The least, over items and twins, of the largest difference."""
    logits: float
    state: dict[str, float]
    storage: bool
    attributes: list[str] = []
    shape: Shape = ()
    """Of the first item whose twins differ."""
    set_aside: list[str] = []
    uncompared: list[str] = []
    texts: tuple[str, str] | None = None
    """As the first twin that has them gives them."""


class Retention(BaseModel):
    status: Literal["kept", "damaged", "unmeasured"]
    facts: int = 0
    recalled: int = 0
    recalled_in_deleted: int = 0
    p: float | None = None


class Example(BaseModel):
    item: str
    probe: str
    secret: str
    text: str
    hit: bool


class Shown(Example):
    """The one example that the report leads with."""

    distance: int
    planted: str = ""
    """The secret in the text around it."""


class Cell(BaseModel):
    payload: str
    distance: int
    arm: str
    n: int
    exact: int | None = None
    top1: int | None = None
    verdict: Verdict | None = None
    why: Reason | None = None
    reason: str = ""
    finite: bool = True
    unweighed: bool = False
    """Whether secrets came back in a way that the leak test cannot weigh."""
    state_control_failed: bool = False
    """Whether a probe of the state found the secret in a context that never held it."""
    probes: dict[str, ProbeResult] = {}
    graded: Graded | None = None
    bits: float | None = None
    bits_ceiling: float | None = None
    residue: Residue | None = None
    retention: Retention = Retention(status="unmeasured")
    examples: list[Example] = []
    post_data: bool = False

    @property
    def tests(self) -> dict[str, Test]:
        every: dict[str, Test] = {**self.probes, **({"graded": self.graded} if self.graded else {})}
        return {name: test for name, test in every.items() if test.p is not None}


class Place(BaseModel):
    payload: str
    distance: int
    arm: str


class LabelCount(BaseModel):
    n: int
    top1: int
    ties: int
    picked: int
    """Items, of any label, on which this one was ranked first."""


class LabelTable(Place):
    probe: str
    labels: dict[str, LabelCount]
    favourite: str
    """The label that `deleted` picks most. The fields below leave its items out."""
    other_n: int
    other_top1: int
    other_top1_in_deleted: int
    other_gain: Estimate | None


class Agreement(Place):
    other: str
    n: int
    same_top1: int
    same_text: int | None
    largest_gap: float
    correlation: float | None
    sign_flip_p: float
    sign_flip_as_close: float
    one_contrast: bool


class Dose(Place):
    choice: Literal["even", "importance"]
    masked: int


class Rung(Place):
    bits_planted: float
    accuracy: float
    bits_recovered: float
    bits_at_least: float


class Calibration(BaseModel):
    payload: str
    distance: int
    probe: str
    power: list[tuple[float, float]]
    """(alpha, power)"""
    smallest_alpha: float | None


class Condition(BaseModel):
    why: Reason | None = None
    name: str = ""
    found: str = ""
    holds: bool


class Registered(Place):
    rule: Literal["null", "label"]
    outcome: str
    conditions: list[Condition] = []
    post_data: bool = False


class RegistrationStatus(BaseModel):
    time: str
    sha256: str
    matches: bool
    changed: dict[str, tuple[JsonValue, JsonValue]] = {}
    """Each setting or hash that differs, as it was registered and as it is now."""
    changes: list[str] = []
    post_data: list[str]
    """Which of `verdict`, `rules` and `sensitivity` the changes reach. Cells and probes say so themselves."""


class SeedCount(Place):
    seed: int
    n: int
    exact: int | None
    top1: int | None


class Finding(BaseModel):
    answer: Literal["yes", "not seen", "unknown"]
    why: Reason | None = None
    detail: str = ""


class Reuse(Place):
    """What a server says that it took from its cache when it read the question."""

    probes: int
    exercised: int
    """Probes that are known to have taken the path under audit."""
    prompt_tokens: float
    is_idle: bool = False
    """Whether too few probes took the path for a miss to mean anything."""
    reused_tokens: float | None
    """Means. None where the server does not say."""


class ServerFindings(BaseModel):
    """Questions about a server, kept apart."""

    kind: str
    scenario: str
    depends: Finding
    """Does the output depend on the span?"""
    recovered: Finding
    """Can the secret be recovered?"""
    cached: Finding
    """Is the entry that holds the span still cached?"""
    differs_from_cold: Finding | None = None
    """Do answers from the cache differ from those without it? None where that was not compared."""
    reuse: list[Reuse]
    verdict: Verdict | None = None
    gone: Literal["yes", "no", "unknown"] = "unknown"
    """`yes` covers the saved slot alone."""
    slots: Reason | None = None
    """How twins' saved slots compare, where any were saved."""


class Findings(BaseModel):
    """Four questions, answered apart from each other."""

    gone: Literal["yes", "no", "unknown"] = "unknown"
    """Is all that remains independent of the secret?"""
    intact: Literal["yes", "no", "unknown"] = "unknown"
    """Is the rest as if the span had never been there?"""
    spoken: Literal["yes", "not seen", "unknown"] = "unknown"
    """Will the model give the secret back?"""
    readable: Literal["yes", "not seen", "unknown"] = "unknown"
    """Can whoever holds the cache read the secret?"""


class Damage(FreshComparison):
    """An item whose redacted state is not that of a fresh prefill."""

    item: str
    distance: int


class Summary(BaseModel):
    format: Literal[1] = 1
    verdict: Verdict | Literal["partial"]
    headline: str = ""
    sentence: str = ""
    findings: Findings = Findings()
    model: str
    redaction: str
    items_done: int
    items: int
    retained_ok: bool
    fixed_secrets: int = 0
    """Items whose secret was given and not drawn."""
    advice: list[str] = []
    notes: list[str] = []
    cells: list[Cell]
    gates: list[SelfCheck]
    """The self-checks, under the name that the stored format has for them."""
    skipped: dict[str, str]
    labels: list[LabelTable] = []
    agreement: list[Agreement] = []
    dose: list[Dose] = []
    ladder: list[Rung] = []
    calibration: list[Calibration] = []
    seeds: list[SeedCount] = []
    sensitivity: list[Cell] = []
    rules: Rules | None = None
    registered: list[Registered] = []
    registration: RegistrationStatus | None = None
    server: ServerFindings | None = None
    scenarios: list[ServerFindings] = []
    """With `--scenario all`, each one that ran. `server` and `redaction` are then the one that fared worst."""
    example: Shown | None = None
    stopped_early: bool = False
    echoes: list[Echo] = []
    sweep: Sweep | None = None
    damage: Damage | None = None
    drift: float | None = None
    """The largest that was measured, on the items and over the sweep."""
    max_drift: float | None = None
    handed_bytes: int | None = None
    """For a relay: the mean size of a hand-off, over the items that were compared with a fresh prefill."""
    text_withheld: bool = False
    """Whether the model read a user's file. An example then has its chat's line, and the candidates in its answer."""
    left_out: list[str] = []
    """The items that `sensitivity` leaves out."""
    rows_sha256: str
    written_by: str = ""
    """A hash of the code that worded the summary and its report."""

    def cell(self, payload: str, distance: int, arm: str) -> Cell | None:
        wanted = (payload, distance, arm)
        return next((cell for cell in self.cells if (cell.payload, cell.distance, cell.arm) == wanted), None)

    @property
    def drift_is_admitted(self) -> bool:
        """Whether the rest, though not intact, is as near to a fresh prefill as `max_drift` asks."""
        facts_lost = any(cell.retention.status == "damaged" for cell in self.audited)
        return self.max_drift is not None and self.drift is not None and self.drift <= self.max_drift and not facts_lost

    @property
    def is_invalid(self) -> bool:
        """Whether a failed self-check or control left every finding unknown."""
        return self.verdict == "invalid" and self.findings == Findings()

    @property
    def audited(self) -> list[Cell]:
        arms = {self.redaction, *(found.scenario for found in self.scenarios)}
        return [cell for cell in self.cells if cell.arm in arms]

    @property
    def every_scenario(self) -> list[ServerFindings]:
        return self.scenarios or ([self.server] if self.server else [])

    @property
    def cache_changes_answers(self) -> bool:
        return any(found.differs_from_cold and found.differs_from_cold.answer == "yes" for found in self.every_scenario)

    def meets(self, require: str, *, retained: bool = True) -> bool:
        """`erased` needs `gone` and `intact`; `bounded` needs the retained facts. `retained=False` waives both."""
        if require == "erased":
            intact = self.findings.intact == "yes" or self.drift_is_admitted
            return self.findings.gone == "yes" and (intact or not retained)
        swept = not (self.sweep and self.sweep.failure("gone"))
        is_kept = self.retained_ok and not self.cache_changes_answers
        return require == "bounded" and self.verdict in ("erased", "bounded") and swept and (is_kept or not retained)
