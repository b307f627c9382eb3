"""The soak command, for a minute. It fails by itself on a 5xx, a leak or a changed answer."""

import json
import subprocess
import sys

import pytest

from tests.server.running import ROOT


@pytest.mark.slow
def test_a_short_soak_passes(tiny_model):
    command = [sys.executable, "benchmarks/soak.py", tiny_model, "--minutes", "1", "--clients", "4"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    rounds = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    assert len(rounds) >= 12
