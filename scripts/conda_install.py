"""Install packages from conda-forge into a folder, with no conda or mamba on the machine.

conda_install.py FOLDER PACKAGE...
"""

import asyncio
import os
import sys
from pathlib import Path

import rattler


async def install(folder: Path, packages: list[str]) -> None:
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, folder, execute_link_scripts=True, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(Path(sys.argv[1]), sys.argv[2:]))
    # rattler's threads are still running, and sometimes crash the interpreter's shutdown.
    os._exit(0)
