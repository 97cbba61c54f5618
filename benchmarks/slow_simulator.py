"""PPO on 64 copies of a simulator that waits, on two workers: with threads, with processes, and with neither."""

import argparse
import os

import measure

COPIES, WORKERS = 64, 2
# In lockstep a default rollout takes up to 15 minutes. The rate there does not depend on its length, so it is cut.
CASES = {
    "threads": [f"--env_threads={COPIES // WORKERS}"],
    "processes": ["--vectorization_mode=async", "--rollout_steps=32"],
    "neither": ["--rollout_steps=2"],
}


def main() -> None:
    """Records each case's rate, its share of the ideal rate, and its memory."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env_name", default="sleeping:Sleeping-v0")
    parser.add_argument("--env_kwargs", default='{"pause": [0.02, 0.2]}')
    parser.add_argument("--mean_step", type=float, default=0.11, help="in seconds, for the ideal rate")
    parser.add_argument("--seconds", type=float, default=80, help="of training; the first iteration counts too")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    os.environ["PYTHONPATH"] = os.pathsep.join([str(measure.HERE), os.environ.get("PYTHONPATH", "")])
    command = ["ppo", f"--env_name={options.env_name}", f"--env_kwargs={options.env_kwargs}"]
    command += [f"--num_envs={COPIES}", f"--num_workers={WORKERS}"]
    for case in options.cases:
        run = measure.run([*command, *CASES[case]], options.seconds)
        share = run.rate * options.mean_step / COPIES
        measure.keep("slow_simulator", f"{options.env_name}: {case}", run.summary() | {"of_ideal": round(share, 3)})


if __name__ == "__main__":
    main()
