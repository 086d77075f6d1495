"""Takes a bundle's FP32 graphs to the ones that a variant is built from."""

import msgspec

from cafcn_deploy.backends import runtime
from cafcn_deploy.backends.base import Variant
from cafcn_deploy.bundle import Bundle
from cafcn_deploy.bundle.manifest import RANGES
from cafcn_deploy.graphs.attention import with_plugin
from cafcn_deploy.graphs.fp16 import to_fp16
from cafcn_deploy.graphs.int8 import Ranges, to_int8
from cafcn_deploy.graphs.loading import HEAVY_GRAPHS, Graphs, inline_attention, load_graphs
from cafcn_deploy.graphs.rewrites import rewrite_exactly


def lower(bundle: Bundle, variant: Variant, ranges: bytes | None = None) -> Graphs:
    graphs = load_graphs(bundle)
    for name in HEAVY_GRAPHS:
        if variant.precision == "fp16":
            graphs[name] = to_fp16(graphs[name])
        elif variant.precision == "int8":
            decoded = msgspec.json.decode(ranges or bundle.read(RANGES), type=Ranges)
            graphs[name] = to_int8(graphs[name], decoded[name], runtime(variant.backend).UNSIGNED_INT8)
        graphs[name] = rewrite_exactly(graphs[name], variant)
    finish = with_plugin if variant.attention == "plugin" else inline_attention
    return {name: finish(model) for name, model in graphs.items()}
