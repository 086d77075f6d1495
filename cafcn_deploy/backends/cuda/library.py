"""One of the two TensorRT products, with its logger, our plugin and its caches on disk."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from cafcn_deploy.backends.base import Variant
from cafcn_deploy.backends.cuda.gpu import find_gpu
from cafcn_deploy.errors import BackendError, OutputError
from cafcn_deploy.files import cache_folder, write_whole

PORTS = "ports.json"
_DIGEST_BYTES = hashlib.sha256().digest_size


class Library:
    def __init__(self, trt: Any, *, rtx: bool) -> None:
        self.trt, self.rtx = trt, rtx
        self.logger = trt.Logger(trt.Logger.ERROR)  # TensorRT keeps the first that it is given, for good

    def fingerprint(self) -> str:
        return f"{self.trt.__version__} {find_gpu() or 'no GPU'}"

    def register_plugin(self, variant: Variant) -> None:
        if variant.attention == "plugin":
            from cafcn_kernels import plugin
            from cafcn_kernels.errors import KernelError

            try:
                plugin.register(self.trt)
            except KernelError as error:
                raise BackendError(str(error)) from error

    def recall(self, name: str) -> bytes:
        """What `remember` stored for this version and GPU. TensorRT is never handed a damaged copy."""
        with suppress(OSError):
            stored = self._path(name).read_bytes()
            if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
                return stored[_DIGEST_BYTES:]
        return b""

    def remember(self, name: str, data: bytes) -> None:
        with suppress(OSError, OutputError):  # a read-only cache only costs time
            self._path(name).parent.mkdir(parents=True, exist_ok=True)
            write_whole(self._path(name), hashlib.sha256(data).digest() + data)

    def _path(self, name: str) -> Path:
        return cache_folder() / "tensorrt" / f"{name}-{hashlib.sha256(self.fingerprint().encode()).hexdigest()[:16]}"
