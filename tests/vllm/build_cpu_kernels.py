"""Builds the few CPU kernels that let vLLM's official wheel run a small model without a GPU.

    python tests/vllm/build_cpu_kernels.py OUTPUT.so

It downloads the installed vLLM's source, needs g++ and a processor with AVX2, takes minutes, and
supports head size 64 only.
"""

import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib.metadata import version
from pathlib import Path

from torch.utils import cpp_extension

FILES = ["activation", "block_table", "cpu_attn", "cpu_isa", "input_batch", "layernorm"]
FILES += ["mamba_cpu", "pos_encoding", "sampling_kernels", "utils"]
DEFINES = ["VLLM_CPU_EXTENSION", "VLLM_NUMA_DISABLED", "VLLM_STANDALONE_CPU_MRV2"]


def download(work):
    release = version("vllm")
    # pip runs the source's setup.py for its metadata, which must not look for a GPU.
    environment = {**os.environ, "VLLM_TARGET_DEVICE": "empty", "VLLM_VERSION_OVERRIDE": release}
    pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--no-build-isolation"]
    wanted = ["--no-binary", "vllm", "-d", work, f"vllm=={release}"]
    subprocess.run([*pip, *wanted], env=environment, check=True)
    shutil.unpack_archive(work / f"vllm-{release}.tar.gz", work)
    return work / f"vllm-{release}"


def build(sdist, output, work):
    cpu = sdist / "csrc" / "cpu"
    generate = runpy.run_path(str(cpu / "generate_cpu_attn_dispatch.py"))["generate_header_file"]
    generate.__globals__.update(HEAD_DIMS_32=[64], HEAD_DIMS_16=[])
    (work / "cpu_attn_dispatch_generated.h").write_text(generate())
    # vLLM uses oneDNN, which is not built, if it finds an operator of this name.
    bindings = work / "torch_bindings.cpp"
    text = (cpu / bindings.name).read_text()
    bindings.write_text(text.replace('"create_onednn_mm_handler(', '"no_onednn_mm_handler('))

    includes = [work, cpu, cpu.parent, sysconfig.get_path("include")]
    flags = ["-std=c++20", "-O1", "-fPIC", "-fopenmp", "-mavx2", "-mf16c", "-w"]
    flags += [f"-D{name}" for name in DEFINES]
    flags += [f"-I{path}" for path in (*includes, *cpp_extension.include_paths())]
    objects = []
    for source in (bindings, *(cpu / f"{name}.cpp" for name in FILES)):
        print("compiling", source.name, flush=True)
        objects.append(work / f"{source.stem}.o")
        subprocess.run(["g++", *flags, "-c", source, "-o", objects[-1]], check=True)

    (libraries,) = cpp_extension.library_paths()
    link = ["g++", "-shared", "-fopenmp", *objects, "-o", output, f"-L{libraries}"]
    link += [f"-Wl,-rpath,{libraries}", "-ltorch", "-ltorch_cpu", "-lc10"]
    subprocess.run(link, check=True)
    # The bindings name every kernel. Those that were left out abort if they are called.
    report = subprocess.run(["ldd", "-r", output], capture_output=True, text=True, check=True)
    lines = (report.stdout + report.stderr).splitlines()
    missing = {line.split()[2] for line in lines if line.startswith("undefined symbol: _Z")}
    stubs = work / "stubs.cpp"
    stubs.write_text(
        "".join(f'extern "C" void {name}() {{ __builtin_abort(); }}\n' for name in missing)
    )
    subprocess.run([*link, "-fPIC", stubs], check=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    output = Path(sys.argv[1]).resolve()
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as work:
        build(download(Path(work)), output, Path(work))
