"""Compiles a configured build for macOS 14 on Apple silicon, and links the product.

Tests are only parsed. The programs link against macOS's libSystem and MLX's own Mac library. Other
libraries cannot be had for a Mac here, so the names that belong to them are left open.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CROSS = ROOT / ".deps/cross"
HEADERS = ["libcxx/include", "libcxxabi/include", "include", "libc/include/any-macos-any"]
# Zig's libc++ has no site configuration. With the availability annotations, a function that the
# system's own libc++ lacks on macOS 14 is an error, as it is with Apple's compiler.
LIBCXX_SETTINGS = [
    "ABI_VERSION=1",
    "ABI_NAMESPACE=__1",
    "HARDENING_MODE=_LIBCPP_HARDENING_MODE_NONE",
    "HAS_FILESYSTEM=1",
    "HAS_LOCALIZATION=1",
    "HAS_MONOTONIC_CLOCK=1",
    "HAS_MUSL_LIBC=0",
    "HAS_RANDOM_DEVICE=1",
    "HAS_TERMINAL=1",
    "HAS_THREADS=1",
    "HAS_UNICODE=1",
    "HAS_VENDOR_AVAILABILITY_ANNOTATIONS=1",
    "HAS_WIDE_CHARACTERS=1",
    "PSTL_BACKEND_SERIAL",
]
COMPILER = [
    str(CROSS / "bin/zig"),
    "clang",
    "--no-default-config",
    "--target=arm64-apple-macos14.0",
    "-nostdinc",
    "-Werror",
    "-Wno-unknown-warning-option",
    *(f"-isystem{CROSS / 'lib/zig' / folder}" for folder in HEADERS),
    *(f"-D_LIBCPP_{setting}" for setting in LIBCXX_SETTINGS),
]
LINKER = [
    str(CROSS / "bin/ld64.lld"),
    *("-arch", "arm64", "-platform_version", "macos", "14.0", "14.0"),
    "--error-limit=0",
    *("-sectcreate", "__TEXT", "__info_plist", str(ROOT / "src/backends/coreml/ane/Info.plist")),
    str(CROSS / "lib/zig/libc/darwin/libSystem.tbd"),
]
NM = next((ROOT / ".deps/env/bin").glob("*-gnu-nm"), "nm")
PRODUCTS = {"bin/pd-engine": "-execute", "bin/pd-ane-probe": "-execute", "lib/libpd.so.0": "-dylib"}
TARGET = r"CMakeFiles/([\w-]+)\.dir"
# The names of the C++ runtime, and of libraries in C++.
FOREIGN = re.compile(
    r"__Z(T[A-Z]|T[hv][n\d_]+)?(N?K?(St|3fmt|6spdlog|3hwy|3CLI|10__cxxabiv1)|[nd][wal]|P?K?[a-z]$)"
    r"|___(cxa_|gxx_personality|dynamic_cast)"
)


def portable_options(command: str) -> list[str]:
    """The definitions, include folders, standard and warnings of a compile command."""
    words = iter(shlex.split(command))
    options = []
    for word in words:
        if word in ("-isystem", "-include"):
            options += [word, next(words)]
        elif word.startswith(("-D", "-I", "-U", "-W", "-std=")):
            options.append(word)
    return options


def run(command: list[str | Path], folder: Path = ROOT) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")


@dataclass
class Source:
    file: Path
    target: str  # CMake's
    options: list[str]
    is_shipped: bool

    def object_in(self, folder: Path) -> Path:
        return folder / f"{self.target}.{self.file.name}.o"

    def compiles(self, folder: Path) -> bool:
        result = ["-c", "-o", str(self.object_in(folder))] if self.is_shipped else ["-fsyntax-only"]
        done = run([*COMPILER, *self.options, *result, self.file])
        if done.returncode != 0:
            print(f"{self.file}:\n{done.stdout}{done.stderr}", flush=True)
        return done.returncode == 0


def read_sources(build: Path) -> list[Source]:
    sources = []
    for entry in json.loads((build / "compile_commands.json").read_text()):
        target = re.findall(TARGET, entry["output"])[0]
        if target != "pd_cuda" and not entry["file"].endswith(".cu"):
            shipped = Path(entry["output"]).is_relative_to(build / "src")
            options = portable_options(entry["command"])
            sources.append(Source(Path(entry["file"]), target, options, shipped))
    # A Mac has no CUDA, whatever this machine has.
    like = next(source for source in sources if source.target == "pd_device")
    return sources + [
        replace(like, file=ROOT / "src/backends/cuda" / name, target="pd_cuda")
        for name in ("card.cpp", "not_built.cpp")
    ]


def mac_mlx() -> Path:
    pin = re.findall(r"mlx-metal==[\d.]+", (ROOT / "env/mlx.txt").read_text())[0]
    folder: Path = CROSS / pin
    if not folder.exists():
        options = ["--quiet", "--no-deps", "--only-binary", ":all:", "--root-user-action", "ignore"]
        where = ["--platform", "macosx_14_0_arm64", "--target", str(folder)]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *where, pin], check=True)
    return folder / "mlx/lib/libmlx.dylib"


def links(product: str, kind: str, sources: list[Source], build: Path, folder: Path) -> bool:
    """With what this machine's own link command names."""
    ninja = ROOT / ".deps/env/bin/ninja"
    words = shlex.split(run([ninja, "-t", "commands", "-s", product], build).stdout)
    libraries = [word for word in words if re.fullmatch(r"/\S*\.so[\d.]*", word)]
    output = folder / Path(product).name
    command: list[str | Path] = [*LINKER, kind, "-o", output]
    if any(name.endswith("libmlx.so") for name in libraries):
        command.append(mac_mlx())
    seen = set()
    for word in words:
        archive = re.fullmatch(r"src/\S*/lib(\w+)\.a", word)
        for target in [archive[1]] if archive else re.findall(TARGET + r"\S*\.o$", word):
            if target not in seen:
                seen.add(target)
                own = [source.object_in(folder) for source in sources if source.target == target]
                command += ["--start-lib", *own, "--end-lib"] if archive else own

    theirs = set(re.findall(r" [A-Zi] (\w+)", run([NM, "-D", *libraries]).stdout))
    for name in re.findall(r"undefined symbol: (\S+)", run(command).stderr):
        if FOREIGN.match(name) or (not name.startswith("__Z") and name[1:] in theirs):
            command += ["-U", name]
    done = run(command)
    if done.returncode != 0:
        print(f"{product}:\n{done.stderr}", flush=True)
    return done.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("pattern", nargs="?", default="", help="only compile the paths that match")
    arguments = parser.parse_args()
    build = arguments.build.resolve()
    folder = build / "macos"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    sources = [one for one in read_sources(build) if re.search(arguments.pattern, str(one.file))]
    with ThreadPoolExecutor(int(os.environ.get("JOBS") or os.cpu_count() or 1)) as pool:
        compiled = sum(pool.map(lambda source: source.compiles(folder), sources))
    print(f"macOS arm64: {compiled} of {len(sources)} files compile")
    if not sources or compiled < len(sources):
        return 1
    if arguments.pattern:
        return 0

    products = dict(PRODUCTS)
    if any(source.target == "pd_mlx_module" for source in sources):
        products["lib/libpd_mlx_module.so"] = "-bundle"
    linked = sum(links(name, kind, sources, build, folder) for name, kind in products.items())
    print(f"macOS arm64: {linked} of {len(products)} programs and libraries link")
    return int(linked < len(products))


if __name__ == "__main__":
    sys.exit(main())
