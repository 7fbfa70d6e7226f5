import subprocess
import sys

SCRIPT = """
import sys, lpk
heavy = {"scipy", "sklearn", "matplotlib", "torchdiffeq", "safetensors", "pandas", "lightning", "transformers"}
print(sorted(heavy & set(sys.modules)))
import lpk.ntk
print(sorted({"scipy", "sklearn", "matplotlib"} & set(sys.modules)))
"""


def test_importing_lpk_and_its_kernels_loads_no_heavy_library():
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], text=True) == "[]\n[]\n"
