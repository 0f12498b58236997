"""The wheel carries the root's scripts inside the package, so that `datasets` and `models` shadow nothing."""

import re
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py
from setuptools.command.editable_wheel import editable_wheel

SCRIPTS = {path.stem for path in Path(__file__).parent.glob("*.py")} - {"setup"}
NAMES = "|".join(SCRIPTS)


class BuildWithScripts(build_py):  # type: ignore[misc]
    def run(self) -> None:
        super().run()
        for name in SCRIPTS:
            source = Path(f"{name}.py").read_text(encoding="utf-8")
            source = re.sub(rf"(?m)^from ({NAMES}) import ", r"from domaingen.\1 import ", source)
            source = re.sub(rf"(?m)^( *)import ({NAMES})\b", r"\1from domaingen import \2", source)
            Path(self.build_lib, "domaingen", f"{name}.py").write_text(source, encoding="utf-8")


class RefuseEditable(editable_wheel):  # type: ignore[misc]
    def run(self) -> None:
        raise SystemExit("An editable install would lack the scripts. Work in the checkout, or use: pip install .")


to_run = Path("requirements.txt").read_text(encoding="utf-8").partition("# For the tests")[0].splitlines()
setup(install_requires=to_run, cmdclass={"build_py": BuildWithScripts, "editable_wheel": RefuseEditable})
