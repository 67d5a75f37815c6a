"""Installs conda-forge's micromamba in the folder given, with py-rattler from PyPI."""

import asyncio
import sys
from pathlib import Path

import rattler


async def install(prefix: Path) -> None:
    cache = prefix / "cache"
    packages = await rattler.solve(
        ["conda-forge"],
        ["micromamba>=2"],
        gateway=rattler.Gateway(cache_dir=cache),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(packages, prefix, cache_dir=cache, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(Path(sys.argv[1])))
