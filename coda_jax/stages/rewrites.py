"""The rewrites on a plan, in their order."""

from coda_jax.stages.adapters import split_adapters
from coda_jax.stages.norms import defer_norms
from coda_jax.stages.plan import Plan, stages_last
from coda_jax.stages.precision import set_precision


def rewritten(plan: Plan) -> Plan:
    """A plan whose stages are ready to run: bare products, with weights in their precision."""
    for rewrite in (stages_last, defer_norms, split_adapters, set_precision, stages_last):
        plan = rewrite(plan)
    return plan
