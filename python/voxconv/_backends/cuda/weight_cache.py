"""The memory that a prepared operator keeps on one device, and its order across streams."""

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from voxconv._arrays import Framework
from voxconv._backends.cuda.device import Device, stream_identity

T = TypeVar("T")


class WeightCache:
    """Another stream waits until the memory is filled, and its release waits for other streams."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._kept: dict[Hashable, tuple[Any, Any]] = {}  # Each with the event that it is ready.
        self._making = threading.Lock()
        self._streams: set[Hashable] = set()
        self._last_uses: dict[Hashable, Any] = {}
        release = weakref.finalize(self, _release, device, self._last_uses, self._kept)
        release.atexit = False

    def keep(self, key: Hashable, make: Callable[[], T], stream: int) -> T:
        """What `make` returned for this key, now or earlier."""
        with self._making:
            if key not in self._kept:
                made = make()
                # Captured work has not run, and may never. So what it would fill is not kept.
                if self._device.is_capturing(stream):
                    return made
                self._kept[key] = made, self._device.record(stream)
        self.wait_for(key, stream)
        kept: T = self._kept[key][0]
        return kept

    def wait_for(self, key: Hashable, stream: int) -> None:
        # With no event, or on the event's own stream, there is nothing to wait for.
        if (kept := self._kept.get(key)) and kept[1] and kept[1].stream != stream:
            self._device.wait(stream, kept[1])

    def used(self, framework: Framework) -> None:
        """Notes that work which reads the memory has been queued."""
        if framework.allocates and self._streams == {framework.stream}:
            return
        stream = stream_identity(framework.stream)
        self._streams.add(stream)
        # A library's allocator recycles memory in stream order, which is enough for one stream.
        needs_event = len(self._streams) > 1 or not framework.allocates
        if needs_event and not self._device.is_capturing(framework.stream):
            self._last_uses[stream] = self._device.record(framework.stream)


def _release(device: Device, last_uses: dict[Hashable, Any], kept: dict[Hashable, Any]) -> None:
    for event in last_uses.values():
        device.synchronize(event)
    kept.clear()
