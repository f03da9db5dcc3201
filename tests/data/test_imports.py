"""What `jetray.data` needs to be installed, and when."""

import subprocess
import sys

CORE = """
import sys
import jetray.data
assert not {"ray", "pyarrow"} & sys.modules.keys()
import jetray.data.reader, jetray.data.writer
assert "ray" not in sys.modules

sys.modules["pandas"] = None
try:
    jetray.data.read_stream("S")
except ModuleNotFoundError as error:
    print(error)
"""


def test_only_the_two_calls_need_ray_and_they_name_a_missing_extra():
    done = subprocess.run([sys.executable, "-c", CORE], capture_output=True, text=True)
    assert "pip install 'jetray[data]'" in done.stdout, done.stderr
