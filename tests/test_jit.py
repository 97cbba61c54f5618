"""numba's cache follows every source that is compiled into a function."""

import os
import subprocess
import sys

from tests.helpers import ROOT

SOURCES = {
    "__init__": "",
    "sizes": "SIZE = 1",
    "inner": "from numba.extending import register_jitable\nfrom game.sizes import SIZE\n"
    "@register_jitable\ndef step(x): return x + SIZE",
    "outer": "from tfdist.jit import compiled\nfrom game.inner import step\nfrom game.other import describe\n"
    "@compiled\ndef play(x): return step(x)",
    "other": "def describe(): pass",
}


def test_an_edit_to_a_callee_or_a_constant_renews_the_cache_and_no_other_does(tmp_path):
    def play(name, source):
        (tmp_path / "game" / f"{name}.py").write_text(source)
        code = "from game.outer import play; print(play(10), len(play.stats.cache_hits))"
        env = {**os.environ, "PYTHONPATH": str(ROOT)}
        return subprocess.check_output([sys.executable, "-B", "-c", code], cwd=tmp_path, env=env, text=True).strip()

    (tmp_path / "game").mkdir()
    for name, source in SOURCES.items():
        (tmp_path / "game" / f"{name}.py").write_text(source)
    assert play("other", SOURCES["other"]) == "11 0"
    assert play("other", "def describe(): return 1") == "11 1"
    assert play("sizes", "SIZE = 2") == "12 0"
    assert play("inner", SOURCES["inner"].replace("+", "*")) == "20 0"
