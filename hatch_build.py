"""Puts the native kernels into a wheel, for every instruction set, so that its users need no compiler."""

import os
import platform
import runpy
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeKernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = Path(tempfile.mkdtemp())
        if version == "editable" or (sys.platform, platform.machine()) != ("linux", "x86_64"):
            return
        kernels = runpy.run_path(f"{self.root}/src/tunecli/kernels/cpu/build.py")
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            builds = {target: pool.submit(kernels["build"], target, self._folder) for target in kernels["TARGETS"]}
        for target, build in builds.items():
            try:
                build.result()
            except kernels["Unavailable"] as reason:  # an old compiler, or none, must not stop an install
                self.app.display_warning(f"The wheel lacks the kernels for {target}: {reason}.")
        if not any(self._folder.iterdir()):
            return
        build_data["force_include"][str(self._folder)] = "tunecli/kernels/cpu/prebuilt"
        build_data |= {"pure_python": False, "tag": "py3-none-linux_x86_64"}  # they use nothing of Python's

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self._folder)
