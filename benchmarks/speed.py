"""Every system's speed beside its original and its peer, in one run. Use an idle machine.

    python benchmarks/speed.py --sb3_python=PATH/bin/python

That Python needs stable-baselines3, ale-py, opencv-python-headless, pillow, numba and absl-py; without it the peers are
left out. Each line of output is JSON. With --all_shapes, one process and one worker are measured too.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent


def main() -> None:
    """Runs each system's own script."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sb3_python")
    parser.add_argument("--all_shapes", action="store_true")
    options = parser.parse_args()
    peer, shapes = options.sb3_python, [] if options.all_shapes else ["--main_only"]
    unreal = ["maze_threads", "breakout_threads", *(["maze_cluster", "maze_1_worker"] if options.all_shapes else [])]
    scripts = [
        (sys.executable, "thought_game_speed.py", shapes),
        (peer, "ppo_sb3.py", ["thought_game", "--max_seconds=10"]),
        (sys.executable, "async_q_speed.py", ["--seconds=10", *shapes, *([f"--peer_python={peer}"] if peer else [])]),
        (sys.executable, "unreal_speed.py", [*unreal, "--seconds=21"]),
        (sys.executable, "unreal_profile.py", ["--actors=1"]),
        (sys.executable, "dl2_speed.py", ["--seconds=10", *shapes]),
        (sys.executable, "ppo_speed.py", [f"--sb3_python={peer}"] if peer else []),
    ]
    for python, script, flags in scripts:
        if python:
            subprocess.run(
                [python, HERE / script, *flags], env={**os.environ, "PYTHONPATH": str(HERE.parent)}, check=True
            )


if __name__ == "__main__":
    main()
