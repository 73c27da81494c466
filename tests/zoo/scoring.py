"""Runs the shape sweep on one of the zoo's redactions."""

from tiny import started_backend

from vestige.auditing.choice import function_arm
from vestige.auditing.state_checks import StateChecks
from vestige.core import shapes
from vestige.core.function import UserFunction
from zoo import damaging, leaky, right
from zoo.parts import redactions_in

RIGHT, LEAKY, DAMAGING = map(redactions_in, (right, leaky, damaging))


def swept(model, redact, planned=None, until=None, **options):
    """The sweep's result; with `until`, as it stands when that finding first fails."""
    arm = function_arm(UserFunction.of("zoo", redact))
    sweeper = StateChecks(started_backend(model), arm, shapes.DEFAULT_MAX_CONTEXT).sweeper
    for sweep in sweeper.steps(planned or shapes.plan(shapes.DEFAULT_MAX_CONTEXT, 0), **options):
        if sweep.failure(until):
            break
    return sweep
