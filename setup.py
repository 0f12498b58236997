"""Builds the flat scripts into one package, so that `datasets` and `models` clobber nothing in site-packages."""

import re
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

MODULES = {path.stem for path in Path(__file__).parent.glob("*.py")} - {"setup"}
SIBLING_IMPORT = re.compile(rf"^( *)from ({'|'.join(MODULES)}) import ", re.MULTILINE)


class BuildAsPackage(build_py):  # type: ignore[misc]
    def run(self) -> None:
        package = Path(self.build_lib, "domaingen")
        package.mkdir(parents=True, exist_ok=True)
        (package / "__init__.py").touch()
        for name in MODULES:
            source = Path(f"{name}.py").read_text(encoding="utf-8")
            (package / f"{name}.py").write_text(SIBLING_IMPORT.sub(r"\1from .\2 import ", source), encoding="utf-8")


setup(cmdclass={"build_py": BuildAsPackage})
