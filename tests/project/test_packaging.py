"""The built wheel, installed outside the checkout, and the pinned dependencies."""

import os
import subprocess
import sys
import sysconfig
import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.paths import PROJECT_ROOT


def test_wheel_contains_everything_that_a_first_run_needs(tmp_path):
    """The libraries come from this environment."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run_command(*command):
        result = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=400
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    run_command(sys.executable, "-m", "build", "--outdir", "dist", PROJECT_ROOT)
    run_command(sys.executable, "-m", "venv", "--without-pip", "env")
    [wheel] = (tmp_path / "dist").glob("*.whl")
    python = tmp_path / "env/bin/python"
    run_command(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel)
    [site_packages] = (tmp_path / "env").glob("lib/python*/site-packages")
    (site_packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))

    source_files = [
        path.relative_to(PROJECT_ROOT)
        for package in ("sharding", "streamer")
        for path in (PROJECT_ROOT / package).rglob("*.*")
        if "__pycache__" not in path.parts
    ]
    assert [path for path in source_files if not (site_packages / path).exists()] == []

    executable = tmp_path / "env/bin/streamer"
    assert "fans" in run_command(executable, "demo")
    (tmp_path / "ratings.csv").write_text("A,X,5\nA,Y,4\nB,X,5\nB,Z,4\n")
    run_command(executable, "load", "ratings.csv")
    assert run_command(executable, "top5", "A").split()[-2:] == ["Z", "32"]


def test_constraints_pin_every_dependency():
    project = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text())["project"]
    requirements = project["dependencies"] + project["optional-dependencies"]["test"]
    pins = (PROJECT_ROOT / "constraints.txt").read_text().split()
    required_names = {canonicalize_name(Requirement(text).name) for text in requirements}
    pinned_names = {canonicalize_name(Requirement(text).name) for text in pins}
    assert required_names - pinned_names == set()
