#!/usr/bin/env bash
# A Jetson's first steps without a Jetson: JetPack 6's Python and the aarch64 wheels, under qemu-user, with 8 of 12 cores
# on as in an AGX Orin's default power mode. There is no GPU, and pip's OpenCV stands in for JetPack's.
#
# Usage: benchmarks/jetson_emulation.sh FOLDER [BUILD-ENGINE OPTIONS]
# It needs qemu-aarch64, micromamba, and Python 3.11 or later with `packaging`. Downloads stay in FOLDER for next time.
set -euo pipefail
ulimit -c 0  # ONNX Runtime aborts on such a machine, which `doctor` must survive
clone=$(realpath "$(dirname "$0")/..")
mkdir -p "${1:?give a folder to work in}"
work=$(realpath "$1")
shift
release=5.15.148-tegra
root=$work/python/aarch64-conda-linux-gnu/sysroot

install() {
    local platforms=(--platform manylinux2014_aarch64)
    for glibc in {17..34}; do platforms+=(--platform "manylinux_2_${glibc}_aarch64"); done
    python3 -m pip install -q --no-compile --no-warn-conflicts --python-version 3.10 --only-binary :all: "${platforms[@]}" --target "$@"
}

# pip would read the dependencies' markers for this machine.
jetson_dependencies() {
    python3 - "$clone/pyproject.toml" "$release" <<'PYTHON'
import sys, tomllib
from packaging.requirements import Requirement

jetson = {"platform_release": sys.argv[2], "platform_machine": "aarch64", "python_version": "3.10"}
with open(sys.argv[1], "rb") as file:
    for wanted in map(Requirement, tomllib.load(file)["project"]["dependencies"]):
        if not wanted.marker or wanted.marker.evaluate(jetson):
            print(f"{wanted.name}{wanted.specifier}")
PYTHON
}

# qemu looks for every file under $root first, so these take the place of the kernel's.
describe_cores() {
    local cpus=$root/sys/devices/system/cpu
    mkdir -p "$cpus" "$root/proc"
    echo 0-11 | tee "$cpus/possible" >"$cpus/present"
    echo 0-7 >"$cpus/online"
    echo 8-11 >"$cpus/offline"
    echo 255 >"$cpus/kernel_max"
    for core in {0..11}; do  # a core that is off keeps its frequency, and loses its topology
        mkdir -p "$cpus/cpu$core/cpufreq"
        echo 2201600 >"$cpus/cpu$core/cpufreq/cpuinfo_max_freq"
        echo $((core < 8)) >"$cpus/cpu$core/online"
    done
    for core in {0..7}; do
        mkdir -p "$cpus/cpu$core/topology"
        echo "$core" | tee "$cpus/cpu$core/topology/"{core_id,core_cpus_list} >"$cpus/cpu$core/topology/thread_siblings_list"
        echo $((core / 4)) >"$cpus/cpu$core/topology/physical_package_id"
        echo $((core / 4 * 4))-$((core / 4 * 4 + 3)) | tee "$cpus/cpu$core/topology/core_siblings_list" >"$cpus/cpu$core/topology/cluster_cpus_list"
        printf 'processor\t: %s\nmodel name\t: ARMv8 Processor rev 1 (v8l)\n' "$core"
        printf 'Features\t: fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp\n'
        printf 'CPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x0\nCPU part\t: 0xd42\nCPU revision\t: 1\n\n'
    done >"$root/proc/cpuinfo"
}

[ -d "$work/python" ] ||
    micromamba create -q -y -p "$work/python" --platform linux-aarch64 -c conda-forge python=3.10 sysroot_linux-aarch64=2.34 libstdcxx
[ -d "$work/wheels" ] || install "$work/wheels" -r <(jetson_dependencies)
[ -d "$work/opencv" ] || install "$work/opencv" --no-deps 'opencv-python-headless<4.12'
describe_cores

# It is its own sys.executable, so child processes are emulated too.
python=$work/python/bin/emulated-python
cat >"$python" <<WRAPPER
#!/bin/sh
exec qemu-aarch64 -cpu cortex-a76 -r $release -L "$root" -E LD_LIBRARY_PATH="$work/python/lib" -0 "\$0" "$work/python/bin/python3.10" "\$@"
WRAPPER
chmod +x "$python"

cd "$work"
rm -rf cache out photos
mkdir photos
cp "$clone"/examples/cups/[2348]-*.jpg photos
export CAFCN_CACHE=$work/cache PYTHONPATH=$clone:$clone/kernels:$work/wheels

echo "== Without OpenCV, as in a plain virtual environment"
{ "$python" -m cafcn_deploy run --group photos --out out 2>&1 || true; } | grep -F docs/jetson.md

PYTHONPATH+=:$work/opencv
echo "== doctor"
"$python" -m cafcn_deploy doctor
if [ $# -gt 0 ]; then
    echo "== build-engine $*"
    "$python" -m cafcn_deploy build-engine "$@"
fi
echo "== run"
"$python" -m cafcn_deploy run --group photos --out out
test "$(head -3 out/results.jsonl | grep -c '"present": true')" = 3
echo "== The cup was found in the three photos that hold it"
