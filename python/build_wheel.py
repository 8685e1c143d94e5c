"""Puts the binary and its shell completions in the wheel. libtorch stays out: it comes with the torch package.

With RUBRIUM_NO_TORCH set, the binary has no use for libtorch, and the wheel depends on nothing.
"""

import json
import os
import platform
import shutil
import subprocess
import tempfile
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

COMPLETIONS = {
    "bash": "share/bash-completion/completions/rubrium",
    "fish": "share/fish/vendor_completions.d/rubrium.fish",
    "zsh": "share/zsh/site-functions/_rubrium",
}
HAS_TORCH = not os.environ.get("RUBRIUM_NO_TORCH")


class Dependencies(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        lines = Path(self.root, "requirements.txt").read_text().splitlines()
        metadata["dependencies"] = [line for line in lines if line.startswith("torch==") and HAS_TORCH]


class Binary(BuildHookInterface):
    def dependencies(self) -> list[str]:
        """A LIBTORCH that is already set saves fetching torch just to compile against it."""
        return [] if os.environ.get("LIBTORCH") else list(self.metadata.core.dependencies)

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        libc, libc_version = platform.libc_ver()
        if libc != "glibc":
            raise SystemExit("Rubrium needs Linux with glibc")
        if not shutil.which("cargo"):
            raise SystemExit("Building Rubrium needs Rust's `cargo` on the PATH: see https://rustup.rs")
        libtorch = (os.environ.get("LIBTORCH") or str(distribution("torch").locate_file("torch"))) if HAS_TORCH else ""
        binary = self.compile(libtorch)
        build_data["force_include"][binary] = "rubrium/bin/rubrium"
        # It runs under any Python, but needs a glibc no older than this one.
        build_data["tag"] = f"py3-none-manylinux_{libc_version.replace('.', '_')}_{platform.machine()}"
        build_data["pure_python"] = False

        self.scripts = tempfile.TemporaryDirectory()
        for shell, place in COMPLETIONS.items():
            script = Path(self.scripts.name, shell)
            environment = {**os.environ, "LD_LIBRARY_PATH": f"{libtorch}/lib"}
            script.write_bytes(subprocess.check_output([binary, "completions", shell], env=environment))
            build_data["shared_data"][str(script)] = place

    def compile(self, libtorch: str) -> str:
        command = "cargo build --release --locked --features no-rpath --message-format json-render-diagnostics"
        command += "" if HAS_TORCH else " --no-default-features"
        messages = subprocess.check_output(command.split(), cwd=self.root, env={**os.environ, "LIBTORCH": libtorch})
        [binary] = filter(None, (json.loads(line).get("executable") for line in messages.splitlines()))
        return str(binary)
