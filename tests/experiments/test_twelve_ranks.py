"""The script checks verdicts, bits and replays itself. Here it has two decode ranks, not eight."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_real_ranks_have_the_simulators_verdicts():
    command = [sys.executable, "-m", "experiments.twelve_ranks", "--ranks=2"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    verdicts = [row.split(" | ")[-1].removesuffix(" |") for row in done.stdout.splitlines()[2:]]
    expected = [
        "2 `nonbinding`",
        "2 `exercised`",
        "1 `exercised`, then 1 `nonbinding`",
        "2 `masked`",
    ]
    assert verdicts[::2] == verdicts[1::2] == expected
