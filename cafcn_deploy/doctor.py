"""What is installed, which back ends work, and what would fix each one that does not."""

import platform
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import msgspec

from cafcn_deploy import __version__
from cafcn_deploy.backends import RUNTIMES, runtime, why_unavailable
from cafcn_deploy.backends.cuda.gpu import NO_GPU, find_gpu, why_kernel_unavailable
from cafcn_deploy.engine.child import call_in_child
from cafcn_deploy.errors import BackendError, install_hint
from cafcn_deploy.files import cache_folder

OPENCV = "opencv"
KERNEL = "co-attention kernel"
_JETSON_RELEASE = Path("/etc/nv_tegra_release")
_PACKAGES = (
    *(
        "numpy",
        "opencv-python-headless",
        "onnx",
        "onnxruntime",
        "openvino",
        "tensorrt",
        "tensorrt-cu12",
        "tensorrt-cu13",
    ),
    *("tensorrt-rtx-cu13-bindings", "pycuda", "cuda-bindings", "nvidia-cuda-nvrtc", "torch", "timm"),
)
_DRIVER_FIX = "install NVIDIA's driver (Ubuntu: sudo ubuntu-drivers install); in Docker, add --gpus all"


class Finding(msgspec.Struct, frozen=True):
    name: str
    works: bool
    detail: str
    fix: str = ""


def describe_machine() -> dict[str, str]:
    facts = {
        "cafcn-deploy": __version__,
        "Python": f"{platform.python_version()} ({sys.executable})",
        "system": platform.platform(),
        "GPU": str(find_gpu() or "none found"),
        "cache": str(cache_folder()),
    }
    if _JETSON_RELEASE.exists():
        facts["Jetson Linux"] = _JETSON_RELEASE.read_text(errors="replace").partition("\n")[0].strip("# ")
    for package in _PACKAGES:
        if found := next(iter(metadata.distributions(name=package)), None):
            facts[package] = found.version
    return facts


def examine() -> list[Finding]:
    """Each back end is started in a process of its own, so one that crashes is a finding like any other."""
    with ThreadPoolExecutor() as pool:
        return [*pool.map(_examine_apart, [OPENCV, *RUNTIMES]), _examine_kernel()]


def _examine_apart(name: str) -> Finding:
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "finding.json")
        child = call_in_child(__name__, "write_finding", name, str(answer))
        if child.status:
            return Finding(name, False, child.describe_crash(), _crash_fix(name))
        finding = msgspec.json.decode(answer.read_bytes(), type=Finding)
    cause = next((line for line in child.output if "[TRT]" in line), None)
    return msgspec.structs.replace(finding, detail=f"{finding.detail} ({cause})") if cause else finding


def write_finding(name: str, path: str) -> None:
    Path(path).write_bytes(msgspec.json.encode(examine_opencv() if name == OPENCV else _examine(name)))


def examine_opencv() -> Finding:
    try:
        import cv2
    except ImportError as error:
        return Finding(OPENCV, False, f"OpenCV cannot be imported ({error})", _opencv_fix())
    streamer = re.search(r"GStreamer:\s+YES", cv2.getBuildInformation())
    fix = "for CSI cameras, uninstall pip's OpenCV and use JetPack's: see docs/jetson.md"
    detail = f"{cv2.__version__}, {'with' if streamer else 'without'} GStreamer"
    return Finding(OPENCV, True, detail, fix if _is_jetson() and not streamer else "")


def _examine(name: str) -> Finding:
    package, *others = RUNTIMES[name].needs
    if not find_spec(package):
        also = f", and {NO_GPU}" if RUNTIMES[name].for_gpus and not find_gpu() else ""
        return Finding(name, False, f"not installed{also}", _install_fix(name))
    if reason := why_unavailable(name):
        detail = f"it builds engines but cannot run them: {reason}" if name == "tensorrt-rtx" else reason
        return Finding(name, False, detail, _pycuda_fix() if find_gpu() else _DRIVER_FIX)
    try:
        variants = runtime(name).variants()
    except BackendError as error:
        cause, _, cure = str(error).partition("; ")
        return Finding(name, False, cause, _install_fix(name) if not cure or "imported" in cause else cure)
    if "pycuda" in others and (failure := _pycuda_failure()):
        return Finding(name, False, failure, _pycuda_fix())
    precisions = ", ".join(dict.fromkeys(variant.precision for variant in variants))
    if name == "torch" and precisions == "fp32":
        fix = "install a CUDA build of PyTorch: https://pytorch.org/get-started" if find_gpu() else ""
        return Finding(name, True, "fp32 on the CPU, with --backend torch", fix)
    return Finding(name, True, precisions)


def _pycuda_failure() -> str | None:
    try:
        from cafcn_deploy.backends.cuda.pycuda_device import PycudaDevice

        device = PycudaDevice()
        with device.active():
            device.allocate(256)
            device.close()
    except (ImportError, BackendError) as error:
        return str(error)
    return None


def _examine_kernel() -> Finding:
    if not (reason := why_kernel_unavailable()):
        return Finding(KERNEL, True, "NVRTC and the GPU support it")
    if not (gpu := find_gpu()):
        return Finding(KERNEL, False, reason, _DRIVER_FIX)
    if reason.startswith("it needs SM"):
        return Finding(KERNEL, False, reason, "none is needed: engines use the runtime's own attention")
    major = gpu.cuda // 1000
    compiler = "nvidia-cuda-nvrtc" if major > 12 else "nvidia-cuda-nvrtc-cu12"
    if _is_jetson():
        return Finding(KERNEL, False, reason, f"sudo apt install nvidia-jetpack; {_bindings_fix()}")
    return Finding(KERNEL, False, reason, f"{_bindings_fix()} {compiler}")


def _is_jetson() -> bool:
    """The same test as pip's, which decides what is installed."""
    return "tegra" in platform.release()


def _opencv_fix() -> str:
    if _is_jetson():
        return "a Jetson uses JetPack's, with NumPy below 2 and --system-site-packages: follow docs/jetson.md"
    return "pip install --force-reinstall opencv-python-headless"


def _crash_fix(name: str) -> str:
    if name == "onnxruntime" and platform.machine() == "aarch64":
        return "none is needed: it aborts where some cores are turned off, and the other back ends do without it"
    return _opencv_fix() if name == OPENCV else _install_fix(name)


def _install_fix(name: str) -> str:
    hint, gpu = install_hint(RUNTIMES[name].extra), find_gpu()
    if name == "tensorrt" and _is_jetson():
        return f"sudo apt install nvidia-jetpack; make the environment with --system-site-packages; then, {hint}"
    return install_hint("tensorrt-cu12") if name == "tensorrt" and gpu and gpu.cuda < 13000 else hint


def _bindings_fix() -> str:
    gpu = find_gpu()
    return f"pip install 'cuda-bindings=={gpu.cuda // 1000 if gpu else 13}.*'"


def _pycuda_fix() -> str:
    return (
        "with the CUDA toolkit, g++ and python3-dev installed, run: "
        f"PATH=/usr/local/cuda/bin:$PATH {_bindings_fix()} pycuda"
    )
