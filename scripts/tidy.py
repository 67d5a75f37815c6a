"""Runs clang-tidy on the C++ files of the configured build, several at a time."""

import argparse
import json
import os
import re
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build"
INCLUDE_FOLDERS = [ROOT / "src", ROOT / "tests", ROOT / "include"]
# Only a wheel's build has a command for it, so clang-tidy borrows another file's.
PYTHON_MODULE = ROOT / "src/python/module.cpp"
# A change to a path that starts with one of these can alter the verdict on any file.
SETTINGS = (".clang-tidy", "CMake", "cmake/", "env/build", "env/lint", "scripts/tidy.py")


def sources() -> list[Path]:
    commands = json.loads((BUILD / "compile_commands.json").read_text())
    files = {Path(command["file"]).resolve() for command in commands}
    files.add(PYTHON_MODULE)
    return sorted(file for file in files if file.suffix in (".cpp", ".cxx"))  # .cxx: a unity file


def with_headers(source: Path) -> set[Path]:
    """The file and every header of ours that it includes, directly or not."""
    found = {source}
    unread = [source]
    while unread:
        file = unread.pop()
        for name in re.findall(r'^\s*#\s*include\s*"([^"]+)"', file.read_text("utf-8"), re.M):
            headers = {(folder / name).resolve() for folder in [file.parent, *INCLUDE_FOLDERS]}
            unread += [header for header in headers - found if header.is_file()]
            found |= headers
    return found


def git_paths(*arguments: str) -> list[str]:
    output = subprocess.check_output(["git", *arguments], cwd=ROOT, text=True)
    return [path for path in output.split("\0") if path]


def affected(files: list[Path], base: str) -> list[Path]:
    try:
        changed = git_paths("diff", "-z", "--name-only", "--no-renames", base, "--")
        changed += git_paths("ls-files", "-z", "--others", "--exclude-standard")
    except subprocess.CalledProcessError:
        return files
    if any(path.startswith(SETTINGS) for path in changed):
        return files
    paths = {ROOT / path for path in changed}

    def inputs(file: Path) -> set[Path]:
        read = with_headers(file)
        return read | {one.parent / "CMakeLists.txt" for one in read if one.suffix == ".cpp"}

    return [file for file in files if inputs(file) & paths]


def passes(file: Path) -> bool:
    # The commands are GCC's, and may name warnings that clang does not have.
    options = ["--quiet", "--extra-arg=-Wno-unknown-warning-option"]
    if file == PYTHON_MODULE:
        folders = [
            sysconfig.get_path("include"),
            f"{sysconfig.get_path('purelib')}/nanobind/include",
        ]
        options += [f"--extra-arg=-isystem{folder}" for folder in folders]
    command = [str(ROOT / ".deps/lint/bin/clang-tidy"), "-p", str(BUILD), *options, str(file)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        print(done.stdout + done.stderr, flush=True)
    return done.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--since", metavar="COMMIT", help="skip files that no later change affects")
    base = parser.parse_args().since
    everything = sources()
    files = affected(everything, base) if base else everything
    print(f"clang-tidy: checking {len(files)} of {len(everything)} files", flush=True)
    with ThreadPoolExecutor(int(os.environ.get("JOBS") or os.cpu_count() or 1)) as pool:
        return 0 if all(list(pool.map(passes, files))) else 1


if __name__ == "__main__":
    sys.exit(main())
