"""Start Python on the stand-in device, which driver.c describes.

    python tests/stand_in/start.py h100|rtx4090|t4 SCRIPT ...

It needs torch's build for CUDA 13: the one that is installed, or one in the folder that LITMODEL_TORCH_CUDA names. It
needs none of NVIDIA's libraries, as the stand-in takes the place of them all.
"""

import os
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

CARDS = "h100", "rtx4090", "t4"
HERE = Path(__file__).parent

# A function of NVIDIA's that driver.c lacks ends the process with its name, unless it is one of these two kinds.
MATMULS = re.compile(r"cublas\w*(gemm|gemv|dot)\w*", re.IGNORECASE)
HAS_NOTHING_TO_DO = re.compile(
    r"__cuda\w+|cuInit|cuLogs\w+|nvmlInit\w*|nvmlDeviceGetHandle\w+|cuptiFinalize|cudaEventRecord\w*|cudaStreamWaitEvent"
    r"|cu\w*(Destroy|Unload|SetAttribute|SetCacheConfig)\w*|cudaSetDevice|cublas(Set|GetMathMode|GetPointerMode)\w*"
    r"|cublasLt\w+Create"
)
NVIDIA_FUNCTION = re.compile(r"(__cuda|cu[A-Z]|cuda|cublas|cudnn|cufft|cupti|curand|cusparse|nccl|nvrtc|nvshmem)\w*")


def site_of(package):
    return Path(find_spec(package).origin).parent.parent


def torch_site():
    """The folder that holds the torch to run."""
    return Path(os.environ.get("LITMODEL_TORCH_CUDA") or site_of("torch")).resolve()


def has_cuda_build():
    version = torch_site() / "torch" / "version.py"
    return version.exists() and bool(re.search(r"^cuda\b.* = '13\.", version.read_text(), flags=re.MULTILINE))


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def build(folder):
    """Compile the driver into this folder, and give it the name of each of NVIDIA's libraries that torch links to."""
    binaries = [path for path in (torch_site() / "torch" / "lib").glob("*.so") if "linalg" not in path.name]
    needed = re.findall(r"\[(lib(?:cu|nv|nccl)\S+)\]", output_of("readelf", "--dynamic", *binaries))
    libraries = {*needed, "libnvidia-ml.so.1", "libcuda.so"} - {"libcuda.so.1"}
    # Each is a function's name, and perhaps an @ and its version.
    symbols = [each.partition("@") for each in output_of("nm", "--dynamic", "--undefined-only", *binaries).split()]
    symbols = [(name, version) for name, _, version in symbols if NVIDIA_FUNCTION.fullmatch(name)]

    # torch looks others up by name as it runs, and Triton compiles C of its own that calls more.
    triton = site_of("triton") / "triton" / "backends" / "nvidia"
    names = {name for name, _ in symbols} | {"nvmlInit"}
    for path in (torch_site() / "torch" / "lib" / "libc10_cuda.so", triton / "driver.c", triton / "driver.py"):
        names |= set(re.findall(r"\b(?:cu|nvml)[A-Z]\w+", path.read_text(encoding="latin-1")))
    (folder / "rest.c").write_text("".join([_PRELUDE, *map(_definition, sorted(names))]))
    (folder / "versions").write_text("".join(f"{each} {{}};\n" for each in {version for _, version in symbols} if each))

    headers = [f"-I{torch_site() / 'nvidia' / 'cu13' / 'include'}", f"-I{triton / 'include'}"]
    linking = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-Wl,--version-script={folder / 'versions'}"]
    sources = [HERE / "driver.c", folder / "rest.c"]
    output_of("cc", "-O1", "-Wall", *headers, *linking, *sources, "-ldl", "-o", folder / "libcuda.so.1")
    for library in libraries:
        (folder / library).symlink_to("libcuda.so.1")


_PRELUDE = """#include <stdio.h>
#include <stdlib.h>
int stand_in_matmul(void);
static int lacks(const char* name) { fprintf(stderr, "The stand-in lacks %s\\n", name); abort(); }
"""


def _definition(name):
    """It is weak, so that one in driver.c takes its place."""
    does_nothing, is_matmul = HAS_NOTHING_TO_DO.fullmatch(name), MATMULS.fullmatch(name)
    result = "0" if does_nothing else "stand_in_matmul()" if is_matmul else "lacks(__func__)"
    return f"__attribute__((weak)) int {name}(void) {{ return {result}; }}\n"


def run(card, *arguments):
    """Run `python ARGUMENTS` on the stand-in for this card, and return its exit status."""
    paths = [HERE.parent.parent, HERE.parent, os.environ.get("LITMODEL_TORCH_CUDA"), os.environ.get("PYTHONPATH")]
    with tempfile.TemporaryDirectory() as folder:
        build(Path(folder))
        settings = {
            "STAND_IN_CARD": card,
            "LD_PRELOAD": f"{folder}/libcuda.so.1",
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [folder, os.environ.get("LD_LIBRARY_PATH")])),
            "TRITON_LIBCUDA_PATH": folder,
            "PYTHONPATH": os.pathsep.join(str(Path(path).resolve()) for path in paths if path),
            "CUDA_VISIBLE_DEVICES": "0",
        }
        return subprocess.run([sys.executable, *arguments], env=os.environ | settings).returncode


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in CARDS or not has_cuda_build():
        sys.exit(__doc__)
    sys.exit(run(*sys.argv[1:]))
