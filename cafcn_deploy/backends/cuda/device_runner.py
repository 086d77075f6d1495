"""Runs a model on a device. Features and banks stay there, and a warm runner allocates nothing.

The graphs run one at a time, on one stream and on fixed blocks. Each call borrows a lane, whose own stream
uploads while another call computes.
"""

import atexit
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from queue import SimpleQueue

from cafcn_deploy.backends.base import Maps
from cafcn_deploy.backends.cuda.device import BATCH_SIZES, Device, Launch, Layout, Programs
from cafcn_deploy.errors import BackendError
from cafcn_deploy.types import GRAPHS, Array, Graph, Pixels

_FEWEST_LANES, _MOST_LANES = 2, 4


@dataclass(frozen=True)
class _Call:
    uploads: Layout
    outputs: Layout
    launch: Launch


@dataclass(eq=False)
class DeviceTensors:
    """A graph's outputs, in a pooled block that goes back when the last reference to them does."""

    graph: Graph
    layout: Layout
    count: int
    address: int
    serial: int
    pool: list[int]

    def __del__(self) -> None:
        # Only the compute stream touches these blocks, so the next user queues behind the last.
        self.pool.append(self.address)


class _Lane:
    def __init__(self, device: Device, upload_size: int, download_size: int) -> None:
        self.stream, self.uploaded, self.done = device.stream(), device.event(), device.event()
        self.outgoing, self.incoming = device.pinned(upload_size), device.pinned(download_size)
        self.staging = device.allocate(upload_size)


class DeviceRunner:
    batch_size = BATCH_SIZES[-1]

    def __init__(self, device: Device, open_programs: Callable[[], Programs], threads: int) -> None:
        self._device = device
        self._programs: Programs | None = None
        self._steps: dict[tuple[Graph, int], _Call] = {}
        self._pools: dict[int, list[int]] = defaultdict(list)
        self._resident: dict[Graph, int] = {}
        self._serials = itertools.count()
        self._lanes: SimpleQueue[_Lane | None] = SimpleQueue()
        self._lane_count = 0
        self._computing, self._closing = threading.Lock(), threading.Lock()
        self._compute = None
        atexit.register(self.close)  # left to the interpreter, the order of teardown is chance
        try:
            with device.active():
                self._programs = open_programs()
                self._set_up(self._programs, min(max(threads, _FEWEST_LANES), _MOST_LANES))
        except BaseException:
            self.close()
            raise

    def encode(self, pixels: Pixels) -> DeviceTensors:
        return self._produce("encoder", len(pixels), {"pixels": pixels})

    def make_bank(self, inputs: dict[str, Array]) -> DeviceTensors:
        return self._produce("bank", 1, inputs)

    def summaries(self, features: DeviceTensors) -> Array:
        with self._lane(features) as lane:
            span = features.layout.spans["summary"]
            layout = Layout({"summary": features.layout.ports["summary"]}, features.layout.batch)
            with self._computing:
                target = lane.incoming[: span.stop - span.start]
                self._device.download(target, features.address + span.start, self._compute)
                self._device.record(lane.done, self._compute)
            self._device.finish(lane.done)
            return layout.view(lane.incoming, "summary")[: features.count].copy()

    def decode(self, features: DeviceTensors, bank: DeviceTensors, weights: Array) -> Maps:
        with self._lane(features, bank) as lane:
            step = self._upload("decoder", features.count, {"weights": weights}, lane)
            with self._computing:
                for held in (features, bank):
                    if self._resident.get(held.graph) != held.serial:
                        self._device.copy(self._blocks[held.graph], held.address, held.layout.size, self._compute)
                        self._resident[held.graph] = held.serial
                self._launch(step, lane)
                self._device.download(lane.incoming[: step.outputs.size], self._blocks["decoder"], self._compute)
                self._device.record(lane.done, self._compute)
            self._device.finish(lane.done)
            return Maps(*(step.outputs.view(lane.incoming, name)[: features.count].copy() for name in Maps._fields))

    def upload_only(self, pixels: Pixels) -> None:
        """The first step of `encode` on its own, finished, for timing."""
        with self._lane() as lane:
            self._upload("encoder", len(pixels), {"pixels": pixels}, lane)
            self._device.finish(lane.uploaded)

    def wait(self) -> None:
        """Return when the device has done all that was queued."""
        with self._lane():
            self._drain()

    def close(self) -> None:
        """Calls under way finish first. Then graphs go before programs, and those before streams and memory."""
        with self._closing:
            if self._lane_count < 0:
                return
            lanes = [self._lanes.get() for _ in range(self._lane_count)]
            self._lane_count = -1
            self._lanes.put(None)
        atexit.unregister(self.close)
        with suppress(BackendError), self._device.active():  # after a fault, which was reported, every call fails
            if self._compute is not None:
                self._drain()
            self._steps.clear()
            if self._programs:
                self._programs.close()
            for lane in lanes:
                vars(lane).clear()
            self._programs = self._compute = None
            self._device.close()

    def _set_up(self, programs: Programs, lanes: int) -> None:
        device, ports = self._device, programs.ports
        on_device = ports["encoder"].outputs.keys() | ports["bank"].outputs.keys()
        uploads = {g: {name: port for name, port in ports[g].inputs.items() if name not in on_device} for g in GRAPHS}
        upload_size = max(Layout(uploads[graph], self.batch_size).size for graph in GRAPHS)
        sizes = {graph: Layout(ports[graph].outputs, self.batch_size).size for graph in GRAPHS}
        self._compute = device.stream()
        self._inbox = device.allocate(upload_size)
        self._blocks = {graph: device.allocate(size) for graph, size in sizes.items()}
        for address, size in [(self._inbox, upload_size), *zip(self._blocks.values(), sizes.values(), strict=True)]:
            device.clear(address, size, self._compute)
        for batch, graph in itertools.product(reversed(BATCH_SIZES), GRAPHS):
            if graph != "bank" or batch == 1:
                self._drain()
                layouts = {name: Layout(ports[name].outputs, batch) for name in GRAPHS}
                addresses = (uploaded := Layout(uploads[graph], batch)).addresses(self._inbox)
                for name in GRAPHS:
                    addresses |= layouts[name].addresses(self._blocks[name])
                launch = programs.prepare(graph, batch, addresses, self._compute)
                self._steps[graph, batch] = _Call(uploaded, layouts[graph], launch)
        self._drain()
        download_size = max(sizes["decoder"], ports["encoder"].outputs["summary"].bytes_for(self.batch_size))
        for _ in range(lanes):
            self._lanes.put(_Lane(device, upload_size, download_size))
            self._lane_count += 1

    def _drain(self) -> None:
        event = self._device.event()
        self._device.record(event, self._compute)
        self._device.finish(event)

    @contextmanager
    def _lane(self, *used: DeviceTensors) -> Iterator[_Lane]:
        lane = self._lanes.get()
        try:
            if lane is None:
                raise BackendError("this engine is closed")
            if any(held.pool is not self._pools.get(held.layout.size) for held in used):
                raise BackendError("these references were encoded by another Predictor; encode them with this one")
            with self._device.active():
                self._device.finish(lane.done)  # its last upload may still be waiting for its turn
                yield lane
        finally:
            self._lanes.put(lane)

    def _upload(self, graph: Graph, count: int, inputs: dict[str, Array], lane: _Lane) -> _Call:
        if not 1 <= count <= self.batch_size:
            raise BackendError(f"a call takes 1 to {self.batch_size} pictures, not {count}")
        step = self._steps[graph, next(size for size in BATCH_SIZES if size >= count)]
        for name in step.uploads.ports:
            view = step.uploads.view(lane.outgoing, name)
            view[:count] = inputs[name]
            view[count:] = view[0]
        self._device.upload(lane.staging, lane.outgoing[: step.uploads.size], lane.stream)
        self._device.record(lane.uploaded, lane.stream)
        return step

    def _launch(self, step: _Call, lane: _Lane) -> None:
        self._device.follow(lane.uploaded, self._compute)
        self._device.copy(self._inbox, lane.staging, step.uploads.size, self._compute)
        step.launch()

    def _produce(self, graph: Graph, count: int, inputs: dict[str, Array]) -> DeviceTensors:
        with self._lane() as lane:
            step = self._upload(graph, count, inputs, lane)
            size = step.outputs.size
            with self._computing:
                pool = self._pools[size]
                address = pool.pop() if pool else self._device.allocate(size)
                held = DeviceTensors(graph, step.outputs, count, address, next(self._serials), pool)
                self._resident[graph] = held.serial
                self._launch(step, lane)
                self._device.copy(address, self._blocks[graph], size, self._compute)
                self._device.record(lane.done, self._compute)
            return held
