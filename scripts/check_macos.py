"""Parses the C++ files of a configured build as clang would for macOS 14 on Apple silicon."""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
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
    "-fsyntax-only",
    "-nostdinc",
    "-Werror",
    "-Wno-unknown-warning-option",
    *(f"-isystem{CROSS / 'lib/zig' / folder}" for folder in HEADERS),
    *(f"-D_LIBCPP_{setting}" for setting in LIBCXX_SETTINGS),
]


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


def passes(entry: dict[str, str]) -> bool:
    command = [*COMPILER, *portable_options(entry["command"]), entry["file"]]
    done = subprocess.run(
        command, cwd=entry["directory"], capture_output=True, text=True, errors="replace"
    )
    if done.returncode != 0:
        print(f"{entry['file']}:\n{done.stdout}{done.stderr}", flush=True)
    return done.returncode == 0


def is_checked(file: Path) -> bool:
    cuda = ROOT / "src/backends/cuda"
    needs_cuda = cuda in file.parents and file.name != "not_built.cpp"
    return file.suffix in (".cpp", ".cxx") and ROOT in file.parents and not needs_cuda


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", type=Path, help="a compile_commands.json")
    parser.add_argument("pattern", nargs="?", default="", help="check only the paths that match")
    arguments = parser.parse_args()
    entries = {
        entry["file"]: entry
        for entry in json.loads(arguments.commands.read_text())
        if is_checked(Path(entry["file"]).resolve()) and re.search(arguments.pattern, entry["file"])
    }
    with ThreadPoolExecutor(int(os.environ.get("JOBS") or os.cpu_count() or 1)) as pool:
        passed = sum(pool.map(passes, entries.values()))
    print(f"macOS arm64: {passed} of {len(entries)} files compile")
    return 0 if entries and passed == len(entries) else 1


if __name__ == "__main__":
    sys.exit(main())
