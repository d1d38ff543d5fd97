"""Compile `src/potluck/kernels` as the package is built, if this machine has a C compiler."""

import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from setuptools import Distribution, Extension


class CompileKernels(BuildHookInterface):
    """The build step that adds the extension to a wheel, or to the source of an editable one."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        source = Path(self.root, "src")
        extension = Extension(
            "potluck.kernels._compiled",
            sorted(map(str, source.glob("potluck/kernels/*.c"))),
            extra_compile_args=["-O3"],
            py_limited_api=True,
            optional=True,  # a failure to compile is a warning
        )
        target = source if version == "editable" else Path(self._scratch.name)
        command = Distribution({"ext_modules": [extension]}).get_command_obj("build_ext")
        command.build_lib, command.build_temp, command.force = str(target), self._scratch.name, True
        command.ensure_finalized()
        command.run()
        built = Path(command.get_ext_fullpath(extension.name))
        if built.exists() and version != "editable":
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data["force_include"][str(built)] = built.relative_to(target).as_posix()
            build_data.update(pure_python=False, tag=f"cp311-abi3-{platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
