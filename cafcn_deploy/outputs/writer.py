"""Hands each picture to all the sinks that `--save` asks for."""

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from cafcn_deploy.outputs.sinks import Context, Item, Sink, sink_class
from cafcn_deploy.results import Failure

_PUBLISH_SHARE = 0.02  # of a long run's time, at most


class Writer:
    """The sinks of one run, as one."""

    def __init__(self, context: Context, save: Collection[str], stream: bool = False) -> None:
        classes = [sink_class(kind) for kind in sorted(save)]
        if stream and any(cls.needs_frames for cls in classes):
            from cafcn_deploy.outputs.sinks.pictures import Frames

            classes.insert(0, Frames)
        self._sinks: list[Sink[Any]] = [cls(context) for cls in classes]
        self.subfolders = {cls.subfolder for cls in classes if cls.subfolder}
        self._next_publishing, self._changed = 0.0, True

    def plan(self, group: str, stems: Sequence[str]) -> Iterator[str]:
        return (path for sink in self._sinks for path in sink.plan(group, stems))

    def start_group(self, group: str) -> None:
        for sink in self._sinks:
            sink.start_group(group)

    def render(self, item: Item) -> list[Any]:
        return [sink.render(item) for sink in self._sinks]

    def write(self, rendered: Sequence[Any]) -> None:
        self._changed = True
        for sink, own in zip(self._sinks, rendered, strict=True):
            sink.write(own)

    def write_failure(self, group: str, failure: Failure) -> None:
        for sink in self._sinks:
            sink.write_failure(group, failure)

    def end_group(self, group: str) -> None:
        self._changed = True
        for sink in self._sinks:
            sink.end_group(group)

    def is_due(self) -> bool:
        """Whether a run without an end should publish now. The larger its documents grow, the rarer that is."""
        return self._changed and time.monotonic() >= self._next_publishing

    def publish(self, groups: Sequence[str], pause: float = 0) -> None:
        """`pause` is the least time until it is due again."""
        began = time.monotonic()
        for sink in self._sinks:
            sink.publish(groups)
        self._next_publishing = began + max(pause, (time.monotonic() - began) / _PUBLISH_SHARE)
        self._changed = False

    def close(self) -> None:
        with ExitStack() as stack:
            for sink in self._sinks:
                stack.callback(sink.close)
