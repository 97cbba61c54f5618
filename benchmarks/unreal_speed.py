"""UNREAL's speed and memory beside the original's, with all auxiliary tasks and rollouts of 20. Run it on idle cores.

The original was measured with two threads and full replay buffers of 2000 steps, so these runs have two actors too,
unless a case says otherwise, and are timed once their buffers are full.
"""

import argparse
import json

import measure

# The flags, and the original's steps per second and peak MB.
MAZE = (["--env_type=maze"], 158, 1260)
BREAKOUT = (["--env_type=gym", "--env_name=Breakout-v0"], 128, 1500)
THREADS = ["--num_workers=0", "--num_threads=2", "--parallel_size=2"]
CLUSTER = ["--num_workers=2", "--parallel_size=2"]
CASES = {
    "maze_threads": (MAZE, THREADS),
    "maze_cluster": (MAZE, CLUSTER),
    "breakout_threads": (BREAKOUT, THREADS),
    "breakout_cluster": (BREAKOUT, CLUSTER),
    "maze_cluster_8_actors": (MAZE, ["--num_workers=2", "--parallel_size=8"]),
    "maze_threads_8_actors": (MAZE, ["--num_workers=0", "--num_threads=2", "--parallel_size=8"]),
    "maze_1_worker": (MAZE, ["--num_workers=1", "--parallel_size=2"]),
    "maze_original_protocol": (MAZE, [*CLUSTER, "--exchange_period=1"]),
}


def main() -> None:
    """Prints one JSON line for each case."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES)[:3], help=f"of {', '.join(CASES)}")
    parser.add_argument("--seconds", type=float, default=28, help="of training for each; the first 10 are not timed")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    yardstick = measure.yardstick()
    for name in options.cases:
        (environment, original_rate, original_mb), layout = CASES[name]
        run = measure.run(["unreal", *environment, *layout], options.seconds, warmup=10)
        times = round(measure.times_the_original(run.rate, original_rate, yardstick), 1)
        line = {"case": name, **run.summary(), "times_original": times, "original_mb": original_mb}
        print(json.dumps(line | {"yardstick": round(yardstick)}), flush=True)


if __name__ == "__main__":
    main()
