"""Runs the shape sweep on one of the zoo's redactions."""

from functools import cache

from tiny import bundled_tokenizer

from vestige.arms.builtin import Arm
from vestige.arms.user import Redaction
from vestige.checks.fresh import FreshCheck
from vestige.checks.sweep import Sweeper
from vestige.engine.host import Host
from vestige.engine.reader import Reader
from vestige.gates.gates import Gates
from vestige.items.prompts import Prompter
from vestige.measure.subject import ArmSubject, case_maker
from vestige.study import shapes
from zoo import damaging, leaky, right
from zoo.parts import redactions_in

RIGHT, LEAKY, DAMAGING = map(redactions_in, (right, leaky, damaging))


@cache
def _engine(model):
    reader = Reader(Host(model))
    maker = case_maker(Prompter(bundled_tokenizer()), reader.host.vocabulary, 0)
    return reader, maker, Gates(reader, maker.case((199, 1, 0)).tokens).tolerance


def swept(model, redact, planned=None, until=None, **options):
    """The sweep's result; with `until`, as it stands when that finding first fails."""
    reader, maker, tolerance = _engine(model)
    subject = ArmSubject(reader, Arm(Redaction.of("zoo", redact).build), tolerance)
    sweeper = Sweeper(subject, maker, FreshCheck(subject, maker), shapes.DEFAULT_MAX_CONTEXT)
    for sweep in sweeper.steps(planned or shapes.plan(shapes.DEFAULT_MAX_CONTEXT, 0), **options):
        if sweep.failure(until):
            break
    return sweep
