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
PRECISIONS = ("fp16", "fp32", "int8")
"""FP16 is the likeliest to be both fast and right. INT8 takes the longest to build."""
_DIGEST_BYTES = hashlib.sha256().digest_size


class Library:
    def __init__(self, trt: Any, *, rtx: bool) -> None:
        self.trt, self.rtx = trt, rtx
        self.logger = trt.Logger(trt.Logger.ERROR)  # TensorRT keeps the first that it is given, for good

    def fingerprint(self) -> str:
        return f"{self.trt.__version__} {find_gpu() or 'no GPU'}"

    def require_driver(self, cuda_13_package: str, alternative: str) -> None:
        """Refuse a build for CUDA 13 on an older driver, where TensorRT itself would not say what to do."""
        from importlib import metadata

        gpu = find_gpu()
        if gpu and gpu.cuda < 13000 and list(metadata.distributions(name=cuda_13_package)):
            raise BackendError(
                f"{cuda_13_package} needs a CUDA 13 driver, and this is {gpu}; "
                f"install driver 580 or later, or {alternative}"
            )

    def new_builder(self) -> Any:
        try:
            return self.trt.Builder(self.logger)
        except TypeError as error:  # how the bindings report that TensorRT gave them nothing
            raise BackendError(f"TensorRT cannot start on {find_gpu() or 'a machine without a GPU'}") from error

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

    def forget(self, name: str) -> None:
        with suppress(OSError):
            self._path(name).unlink()

    def _path(self, name: str) -> Path:
        return cache_folder() / "tensorrt" / f"{name}-{hashlib.sha256(self.fingerprint().encode()).hexdigest()[:16]}"
