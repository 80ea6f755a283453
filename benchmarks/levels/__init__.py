"""Each level's cases. Listing them touches no device."""

from benchmarks.levels import examples, kernels, layer, loss, packing, step

CASES = {
    "kernels": kernels.cases,
    "layer": layer.cases,
    "loss": loss.cases,
    "examples": examples.cases,
    "packing": packing.cases,
    "step": step.cases,
}
