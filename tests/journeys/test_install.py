"""Each way of installing Headrace gives a package that serves, away from the checkout.

One new environment gets the declared dependencies and nothing else, and then each package in turn.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.server.nursery import ROOT
from tests.server.running import Server
from tests.tiny import is_greedy

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

_WHERE = "import headrace; print(*headrace.__path__)"
_LIBRARIES = "from headrace.kernels.cpu.library import built_libraries as built; print(*built())"


def run(*words, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.check_output([*map(str, words)], cwd=cwd, env=env, text=True)


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", ".", cwd=folder)
    return folder / "bin" / "python"


def wheel(python, folder):
    run(python, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=folder)
    [path] = folder.glob("*.whl")
    return path


def sdist(python, folder):
    run(python, "-m", "venv", "builder", cwd=folder)
    builder = folder / "builder" / "bin" / "python"
    run(builder, "-m", "pip", "install", "build", cwd=folder)
    run(builder, "-m", "build", "--sdist", "--outdir", folder, ROOT, cwd=folder)
    [path] = folder.glob("*.tar.gz")
    return path


def git(python, folder):
    commit = run("git", "rev-parse", "HEAD", cwd=ROOT).strip()
    return f"git+{ROOT.as_uri()}@{commit}"


@pytest.mark.parametrize("source", [wheel, sdist, git])
def test_an_installed_package_is_whole_and_serves(python, source, tiny_model, tmp_path):
    tracked = set(run("git", "ls-files", cwd=ROOT / "src" / "headrace").splitlines())
    run(python, "-m", "pip", "uninstall", "--yes", "headrace", cwd=tmp_path)
    run(python, "-m", "pip", "install", "--no-compile", source(python, tmp_path), cwd=tmp_path)

    package = Path(run(python, "-B", "-c", _WHERE, cwd=tmp_path).strip())
    assert package.is_relative_to(python.parents[1])
    files = {str(path.relative_to(package)) for path in package.rglob("*") if path.is_file()}
    built = run(python, "-c", _LIBRARIES, cwd=tmp_path).split()
    assert built in (["avx512bf16", "avx512vnni", "avx512", "avx2"], ["neon"])
    assert files == tracked | {f"kernels/cpu/libheadrace_{name}.so" for name in built}

    flags = "--device", "cpu", "--chat-template", "llama-3"
    command = {"program": python.with_name("headrace"), "command": ("serve",), "cwd": tmp_path}
    with Server(tmp_path, tiny_model, *flags, env={"PYTHONPATH": ""}, **command) as server:
        kernels = server.until_ready().call("/server_info").json["kernels"]
        assert any(name in kernels for name in built)
        greedy = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
        tokens = server.generate(params=greedy, input_ids=[5, 6, 7])["output_ids"]
        assert len(tokens) == 8 and is_greedy(tiny_model, [5, 6, 7], tokens)
        chat = {"messages": [{"role": "user", "content": "Hello"}], "regex": "yes|no"}
        [choice] = server.call("/v1/chat/completions", chat).json["choices"]
        assert choice["message"]["content"] in ("yes", "no")
        assert "playground.js" in server.call("/").text
        assert "Traceback" not in server.log
