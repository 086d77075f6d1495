"""A network's three graphs, as programs for the device runner."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from cafcn_deploy.backends.base import Variant, pad_bank
from cafcn_deploy.backends.cuda.device import BATCH, Launch, Port, Ports
from cafcn_deploy.bundle.manifest import Manifest
from cafcn_deploy.types import Graph
from cafcn_training.models.coattention import computed_by
from cafcn_training.models.network import Graphs, Network
from cafcn_training.models.similarity import MatcherGraphs
from cafcn_training.torch_backend.convolution import Tuner
from cafcn_training.torch_backend.devices import GPU, bytes_at
from cafcn_training.torch_backend.fusion import fuse
from cafcn_training.torch_backend.recorder import Recorder

Named = dict[str, Tensor]


class NetworkPrograms:
    """The group's graphs, or the matcher's if given its manifest. It takes the network over, and rewrites it."""

    def __init__(
        self, network: Network, variant: Variant, routes: dict[str, str], on_gpu: bool, matcher: Manifest | None = None
    ) -> None:
        self._variant, self._place = variant, GPU if on_gpu else torch.device("cpu")
        self._recorder = Recorder() if on_gpu else None
        network.requires_grad_(False).to(self._place)
        dtype = torch.float16 if variant.precision == "fp16" else torch.float32
        fuse(network, dtype, Tuner(routes, self._recorder))
        self._network: Graphs = MatcherGraphs(network) if matcher else network
        side, capacity = network.input_size, network.bank_capacity
        noise = torch.randint(256, (1, side, side, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        pixels, ones = {"pixels": noise.to(self._place)}, torch.ones(1, capacity, device=self._place)
        self._synchronise()
        # One run gives every tensor's shape, and finite values to warm up and tune on.
        with torch.cuda.stream(self._recorder.stream) if self._recorder else ExitStack():
            encoded = self._run("encoder", pixels)
            summary = encoded["summary"]
            if matcher:
                filled = pad_bank(list(summary.cpu().numpy()), matcher)
                banked = {name: torch.from_numpy(value).to(self._place) for name, value in filled.items()}
            else:
                banked = {"summaries": summary[:, None].expand(-1, capacity, *summary.shape[1:]), "valid": ones}
            bank = self._run("bank", banked)
            features = {name: value for name, value in encoded.items() if name != "summary"} | {"weights": ones}
            maps = self._run("decoder", features | bank)
        self._synchronise()
        self._samples = pixels | banked | features | bank
        self.ports: dict[Graph, Ports] = {
            "encoder": Ports(_ports(pixels, BATCH), _ports(encoded, BATCH)),
            "bank": Ports(_ports(banked, 1), _ports(bank, 1)),
            "decoder": Ports(_ports(features, BATCH) | _ports(bank, 1), _ports(maps, BATCH)),
        }

    def prepare(self, graph: Graph, batch: int, addresses: dict[str, int], stream: Any) -> Launch:
        inputs, outputs = (
            {name: self._tensor(addresses[name], port, batch) for name, port in ports.items()}
            for ports in (self.ports[graph].inputs, self.ports[graph].outputs)
        )

        def work() -> None:
            for name, value in self._run(graph, inputs).items():
                outputs[name].copy_(value)

        if not self._recorder:
            return work
        for name, tensor in inputs.items():
            tensor.copy_(self._samples[name])
        self._synchronise()
        captured = self._recorder.capture(work)

        def launch() -> None:
            with torch.cuda.stream(stream):
                captured.replay()

        return launch

    def close(self) -> None:
        if self._recorder:
            self._recorder.close()
        self._samples.clear()

    def _run(self, graph: Graph, inputs: Named) -> Named:
        with self._settings():
            if graph == "encoder":
                summary, features = self._network.encode(inputs["pixels"])
                # Maps are stored channels last, as the convolutions write and read them.
                stored = [x.permute(0, 2, 3, 1) if x.ndim == 4 else x for x in features]
                return {"summary": summary.float()} | {f"features_{index}": x for index, x in enumerate(stored)}
            if graph == "bank":
                bank = self._network.make_bank(*inputs.values())
                return {f"bank_{index}": x for index, x in enumerate(bank)}
            stored = [x for name, x in inputs.items() if name.startswith("features_")]
            features = tuple(x.permute(0, 3, 1, 2) if x.ndim == 4 else x for x in stored)
            bank = tuple(x for name, x in inputs.items() if name.startswith("bank_"))
            logits, presence, attention, _ = self._network.decode(features, bank, inputs["weights"])
            mask = logits[:, 0].float().sigmoid()
            return {"mask": mask, "presence": presence.float(), "attention": attention[:, 0].float()}

    @contextmanager
    def _settings(self) -> Iterator[None]:
        half = self._variant.precision == "fp16"
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            # Its cache of cast weights would not outlive a capture.
            stack.enter_context(torch.autocast(self._place.type, torch.float16, enabled=half, cache_enabled=False))
            if self._recorder and not half:  # cuDNN would otherwise run TF32 under the name of FP32
                stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
            if self._variant.attention == "plugin":
                from cafcn_training.torch_backend.attention import fused_coattention

                stack.enter_context(computed_by(fused_coattention))
            yield

    def _tensor(self, address: int, port: Port, batch: int) -> Tensor:
        with torch.inference_mode(False):  # other threads write to it, outside the caller's mode
            raw = bytes_at(address, port.bytes_for(batch), on_gpu=self._recorder is not None)
            return raw.view(getattr(torch, port.dtype)).view(port.shape_for(batch))

    def _synchronise(self) -> None:
        if self._recorder:
            torch.cuda.synchronize(GPU)


def _ports(tensors: Named, lead: int) -> dict[str, Port]:
    return {name: Port((lead, *x.shape[1:]), str(x.dtype).removeprefix("torch.")) for name, x in tensors.items()}
