"""Takes a bundle's FP32 graphs to the ones that a variant is built from."""

import msgspec

from cafcn_deploy.backends import RUNTIMES
from cafcn_deploy.backends.base import Variant
from cafcn_deploy.bundle import Bundle
from cafcn_deploy.graphs.attention import with_plugin
from cafcn_deploy.graphs.fp16 import half_outputs, to_fp16
from cafcn_deploy.graphs.int8 import Ranges, to_int8
from cafcn_deploy.graphs.loading import HEAVY_GRAPHS, Graphs, inline_attention, load_graphs
from cafcn_deploy.graphs.rewrites import rewrite_exactly


def lower(bundle: Bundle, variant: Variant, ranges: bytes | None = None) -> Graphs:
    """`ranges` are INT8's, in place of the bundle's own."""
    graphs, for_cpu = load_graphs(bundle), not RUNTIMES[variant.backend].for_gpus
    if variant.precision == "fp16":
        graphs["encoder"] = to_fp16(graphs["encoder"])
        graphs["decoder"] = to_fp16(graphs["decoder"], half_outputs(graphs["encoder"]))
    elif variant.precision == "int8":
        from cafcn_deploy.engine.calibration import general_ranges, measure_probe

        probed, moments = measure_probe(graphs, bundle.manifest)
        decoded = msgspec.json.decode(ranges, type=Ranges) if ranges else general_ranges(bundle, probed)
        graphs |= {name: to_int8(graphs[name], decoded[name], for_cpu, moments[name]) for name in HEAVY_GRAPHS}
    graphs |= {name: rewrite_exactly(graphs[name], variant) for name in HEAVY_GRAPHS}
    finish = with_plugin if variant.attention == "plugin" else inline_attention
    return {name: finish(model) for name, model in graphs.items()}
