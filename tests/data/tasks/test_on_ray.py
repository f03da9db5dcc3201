"""Runs the main tests of `on_ray.py`, in a process of their own that can have a Ray."""

import subprocess
import sys
from pathlib import Path


def test_the_guide_and_a_killed_task_on_a_real_ray():
    tests = Path(__file__).with_name("on_ray.py")
    command = [sys.executable, "-m", "pytest", "-q", f"{tests}::TestMain"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
