"""The `rollbook` command itself."""

import subprocess
import sys


def test_help_loads_nothing_heavy():
    script = "import sys, training.cli as c; c.parser(); assert not {'torch', 'dask', 'pyarrow'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
