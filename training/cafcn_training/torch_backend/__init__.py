"""`--backend torch`: the bundle's PyTorch network, in CUDA graphs on a GPU and plainly on a CPU."""

from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import torch

from cafcn_deploy.backends.base import Backend, Variant
from cafcn_deploy.backends.cpu.host import processor
from cafcn_deploy.backends.cuda.device_runner import DeviceRunner
from cafcn_deploy.backends.cuda.gpu import find_gpu, why_kernel_unavailable
from cafcn_deploy.bundle import Bundle
from cafcn_deploy.types import Graph
from cafcn_training.runs import load_network
from cafcn_training.torch_backend.devices import CudaDevice, HostDevice
from cafcn_training.torch_backend.programs import NetworkPrograms

if TYPE_CHECKING:
    from onnx import ModelProto

ROUTES = "routes.json"


def fingerprint() -> str:
    return f"{torch.__version__} {find_gpu() if torch.cuda.is_available() else processor()}"


def uses_gpu() -> bool:
    return torch.cuda.is_available()


def variants() -> list[Variant]:
    if not torch.cuda.is_available():
        return [Variant("torch", "fp32")]
    native = [Variant("torch", precision) for precision in ("fp16", "fp32")]
    fused = [] if why_kernel_unavailable() else [Variant("torch", one.precision, "plugin") for one in native]
    return sorted(fused + native, key=lambda variant: variant.precision)


def build(graphs: dict[Graph, "ModelProto"], variant: Variant, bundle: Bundle, folder: Path) -> None:
    """The weights stay in the bundle. The engine is the fastest route found for each convolution."""
    routes: dict[str, str] = {}
    if torch.cuda.is_available():
        _runner(bundle, variant, routes, threads=1).close()
    (folder / ROUTES).write_bytes(msgspec.json.encode(routes))


def load(folder: Path, variant: Variant, bundle: Bundle, threads: int) -> Backend:
    return _runner(bundle, variant, msgspec.json.decode((folder / ROUTES).read_bytes(), type=dict[str, str]), threads)


def _runner(bundle: Bundle, variant: Variant, routes: dict[str, str], threads: int) -> DeviceRunner:
    with torch.random.fork_rng(devices=[]):  # making layers draws from the caller's generator
        network, _ = load_network(bundle.folder)
    on_gpu = torch.cuda.is_available()
    device = CudaDevice() if on_gpu else HostDevice()
    matcher = bundle.manifest if bundle.prefix else None
    return DeviceRunner(device, lambda: NetworkPrograms(network, variant, routes, on_gpu, matcher), threads)
