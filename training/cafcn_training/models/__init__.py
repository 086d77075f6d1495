"""The networks, built from a recipe's `[network]` table."""

from collections.abc import Callable
from typing import Any

from safetensors.torch import load_file

from cafcn_deploy.bundle.downloads import fetch
from cafcn_training.models.cafcn import Cafcn
from cafcn_training.models.edge import Edge
from cafcn_training.models.icnet import Icnet
from cafcn_training.models.large import Large
from cafcn_training.models.network import Network
from cafcn_training.models.similarity import SimilarityNetwork
from cafcn_training.recipe import CafcnSpec, EdgeSpec, IcnetSpec, LargeSpec, NetworkSpec

__all__ = ["Network", "build_network"]

_NETWORKS: dict[type, Callable[[Any, bool], Network]] = {
    EdgeSpec: Edge,
    LargeSpec: Large,
    CafcnSpec: Cafcn,
    IcnetSpec: Icnet,
}


def build_network(spec: NetworkSpec, pretrained: bool) -> Network:
    """`pretrained` fetches the backbone's ImageNet weights, which stored weights would only replace."""
    network = _NETWORKS[type(spec)](spec, pretrained)
    for attribute, download in network.downloads.items():
        network.get_submodule(attribute).load_state_dict(load_file(fetch(download)))
    if isinstance(spec, EdgeSpec | LargeSpec) and isinstance(network, SimilarityNetwork):
        network.add_parts(spec)
    return network
