"""The layout, the demo, and installing."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from covey.agent.gossip.jar import jar_digest
from tests.cluster import clean_environment

ROOT = Path(__file__).parents[1]
PACKAGES = ("agent", "client", "coordinator", "deploy", "protocol")


def imported_packages(path):
    folders = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, names = getattr(node, "level", 0), [alias.name for alias in node.names]
            names = [node.module] if getattr(node, "module", None) else names
            assert level or not any(name.split(".")[0] == "covey" for name in names), f"{path}: not relative"
            if level > len(folders):
                yield from (name.split(".")[0] for name in names)


@pytest.mark.parametrize("package", PACKAGES)
def test_packages_meet_only_in_the_protocol(package):
    imported = {name for path in (ROOT / package).rglob("*.py") for name in imported_packages(path)}
    assert imported <= {package, "protocol", *(["deploy"] if package == "agent" else [])}
    assert package in ("protocol", "deploy") or "protocol" in imported


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_demo():
    assert "ran exactly once" in run(sys.executable, ROOT / "examples/demo.py")


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_runs_when_installed_elsewhere(source, tmp_path):
    clone = tmp_path / "clone"
    for package in PACKAGES:
        shutil.copytree(ROOT / package, clone / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, clone)
    pip = sys.executable, "-m", "pip", "--disable-pip-version-check"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, clone)
        (what,) = tmp_path.glob("covey-*.whl")
    else:
        git = "git", "-C", clone, "-c", "user.name=covey", "-c", "user.email=covey@example.org"
        for step in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "covey"]:
            run(*git, *step)
        what = f"git+{clone.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    run(*pip, "--python", tmp_path / "venv/bin/python", "install", "--no-compile", what)
    shutil.rmtree(clone)

    environment = clean_environment() | {
        "PATH": f"{tmp_path}/venv/bin:{os.defpath}",
        "COVEYD_CONFIG": os.devnull,
    }
    environment.pop("PYTHONPATH", None)
    options = {"cwd": tmp_path, "env": environment}
    assert run("covey", "up", "--nodes", "1", "--", "covey", "run", "echo", "hello", **options) == "hello\n"
    assert jar_digest(root=ROOT) in run("coveyd", "inspect", "--json", **options)
    (installed,) = tmp_path.glob("venv/lib/*/site-packages/covey")
    shipped = {path.relative_to(installed) for path in installed.rglob("*")}
    wanted = {path.relative_to(ROOT) for package in PACKAGES for path in (ROOT / package).rglob("*.*")}
    assert {path for path in wanted - shipped if "__pycache__" not in path.parts} == set()
