"""The rewrites on a plan, in their order."""

from coda_jax.stages.adapters import split_adapters
from coda_jax.stages.norms import defer_norms, measure_in_epilogues
from coda_jax.stages.plan import Plan, stages_last
from coda_jax.stages.precision import set_precision


def rewritten(plan: Plan) -> Plan:
    """A plan whose stages are ready to run: bare products, with weights in their precision."""
    plan = stages_last(plan)
    for rewrite in (defer_norms, measure_in_epilogues, split_adapters, set_precision):
        plan = rewrite(plan)
    return stages_last(plan)
