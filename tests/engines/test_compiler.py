"""`kernels/compiler.py` alone leans on numba's insides, for a cache that follows the kernels' source."""

import os
import re
import subprocess
import sys
from pathlib import Path

import volnet

# numba documents `cgutils` for those who write intrinsics.
PRIVATE = re.compile(
    r"\bnumba\.(core(?! import cgutils\n)|cpython|np|misc)\b|\b(numba|torch)(\.\w+)*\._[a-zA-Z]"
)

_KERNELS = """
from helper import step
from volnet.kernels.compiler import kernel

@kernel
def compiled(x):
    return step(x)

print(compiled(1), compiled.stats.cache_hits.total())
"""
_HELPER = "from numba.extending import register_jitable\n@register_jitable\ndef step(x): return x + {}\n"


def test_private_interfaces_stand_in_one_file():
    sources = Path(volnet.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if PRIVATE.search(path.read_text("utf-8"))] == ["compiler.py"]


def test_kernels_are_kept_until_a_helper_in_another_file_changes(tmp_path):
    def run(by):
        (tmp_path / "helper.py").write_text(_HELPER.format(by))
        command = [sys.executable, "-B", tmp_path / "kernels.py"]
        return subprocess.check_output(command, env=os.environ | {"VOLNET_CACHE": str(tmp_path)}, text=True)

    (tmp_path / "kernels.py").write_text(_KERNELS)
    assert [run(1), run(1), run(2)] == ["2 0\n", "2 1\n", "3 0\n"]
