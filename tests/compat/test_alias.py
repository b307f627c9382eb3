"""The name `sglang`, and the internals that training frameworks use through it."""

import argparse
import dataclasses
import os
import pickle
import subprocess
import sys

import psutil
import pytest

from headrace.srt.server_args import ServerArgs
from headrace.srt.utils import kill_process_tree
from tests.server.running import ROOT, eventually, gone


def python(folder, *words):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [folder, ROOT, *sys.path]))}
    return subprocess.run(
        [sys.executable, *words], cwd=folder, env=env, capture_output=True, text=True, timeout=120
    )


def test_the_alias_gives_the_same_modules_and_a_comparable_version(tmp_path):
    script = """
import importlib.metadata, importlib.util, headrace
assert importlib.util.find_spec("sglang") is None
import headrace.as_sglang, sglang, sglang.srt.server_args, headrace.srt.server_args
from packaging.version import parse
from sglang import ServerArgs
assert ServerArgs is headrace.ServerArgs and sglang.srt.server_args is headrace.srt.server_args
assert sglang.srt.server_args.__spec__.name == "headrace.srt.server_args"
assert parse(sglang.__version__) >= parse("0.5.4") and sglang.__version__ != headrace.__version__
assert importlib.metadata.version("sglang") == sglang.__version__
import sglang.srt.no_such_part
"""
    assert python(tmp_path, "-c", script).stderr.endswith("'sglang.srt.no_such_part'\n")


def test_a_real_sglang_is_shadowed_only_when_asked(tmp_path):
    (tmp_path / "sglang.py").write_text("__version__ = 'real'")
    show = "import sglang; print(sglang.__version__)"
    assert python(tmp_path, "-c", f"import headrace.srt.utils; {show}").stdout == "real\n"
    assert python(tmp_path, "-c", f"import headrace.as_sglang; {show}").stdout == "1.0.1\n"
    assert "before it" in python(tmp_path, "-c", f"{show}; import headrace.as_sglang").stderr


def test_a_missing_module_is_explained(tmp_path):
    done = python(tmp_path, "-m", "headrace.as_sglang", "no.such")
    assert (done.returncode, done.stderr) == (1, "headrace: there is no module 'no.such'\n")


TRAINER = """
import functools, multiprocessing, socket, subprocess, sys, urllib.request
import psutil
import sglang.server.launch as launch
launch.serve = functools.partial(launch.serve, engine_module="tests.parrot")
from sglang.srt.entrypoints.http_server import launch_server
from sglang.srt.server_args import ServerArgs
from sglang.srt.utils import kill_process_tree
from tests.server.running import eventually, gone

def healthy(url):
    assert process.is_alive()
    try:
        return urllib.request.urlopen(url + "/health_generate").status == 200
    except OSError:
        return False

if __name__ == "__main__":
    subprocess.run([sys.executable, "-m", "sglang.launch_server", "--help"], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        args = ServerArgs(sys.argv[1], host="[127.0.0.1]", port=free.getsockname()[1], nnodes=1)
    args.host = args.host.strip("[]")
    process = multiprocessing.get_context("spawn").Process(target=launch_server, args=(args,))
    process.start()
    try:
        eventually(lambda: healthy(args.url()))
        (engine,) = psutil.Process(process.pid).children()
    finally:
        kill_process_tree(process.pid)
    eventually(lambda: gone(engine) and not process.is_alive())
    print("node", args.node_rank, "is done")
"""


def test_a_trainer_and_its_children_run_under_the_alias(tmp_path, tiny_model):
    (tmp_path / "trainer.py").write_text(TRAINER)
    done = python(tmp_path, "-m", "headrace.as_sglang", "trainer", tiny_model)
    assert "--model-path" in done.stdout and done.stdout.endswith("node 0 is done\n"), done.stderr


def test_server_args_list_refuse_and_check_like_options():
    assert {"tp_size", "nnodes"} <= {spec.name for spec in dataclasses.fields(ServerArgs)}
    args = ServerArgs("model", port=1)
    with pytest.raises(ValueError, match="--port"):
        args.port = -1
    with pytest.raises(ValueError, match="--enable-custom-logit-processor is not supported"):
        args.enable_custom_logit_processor = True
    assert pickle.loads(pickle.dumps(args)).url() == "http://127.0.0.1:1"


def test_a_framework_adds_the_flags_to_its_own_parser():
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    parsed = parser.parse_args(
        ["--model", "7", "--mem-fraction-static", "0.5", "--disable-radix-cache"]
    )
    assert (parsed.mem_fraction_static, parsed.page_size) == (0.5, 16)
    args = ServerArgs.from_cli_args(parsed)
    assert (args.model_path, args.disable_radix_cache, args.nnodes) == ("7", True, 1)
    listed = ["--model", "m", "--lora-paths", "a=b", "c", "--allowed-media-domains", "a.test"]
    args = ServerArgs.from_cli_args(parser.parse_args(listed))
    assert (args.lora_paths, args.allowed_media_domains) == (["a=b", "c"], ["a.test"])


def test_a_tree_may_be_killed_without_its_root():
    with psutil.Popen(["sh", "-c", "sleep 60; read line"], stdin=subprocess.PIPE) as parent:
        (child,) = eventually(parent.children)
        kill_process_tree(parent.pid, include_parent=False)
        eventually(lambda: gone(child))
        assert parent.poll() is None
    kill_process_tree(parent.pid)  # it has ended, which is no error
