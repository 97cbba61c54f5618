"""Every system's speed beside its original and its peers, in one run. Use an idle machine.

    python benchmarks/speed.py --all_shapes --sb3_python=PATH/bin/python --sample_factory_python=PATH/bin/python

It writes every measurement to results/speed.json, and prints a table of the rates. Each `*_speed.py` also runs alone.
"""

import subprocess
import sys
import time

import measure

SYSTEMS = ["thought_game", "async_q", "unreal", "dl2", "ppo"]
COLUMNS = {
    "system": "System",
    "case": "Case",
    "rate": "Steps/s",
    "ratio": "Times the original",
    "scaled": "Scaled",
    "yardstick": "Yardstick",
    "tfdist_times": "tfdist / peer",
    "mb": "MB",
    "startup": "Start-up, s",
}


def help_seconds(command: str) -> float:
    """How long `tfdist COMMAND --help` takes."""
    began = time.monotonic()
    subprocess.run([sys.executable, "-m", "tfdist", command, "--help"], check=True, stdout=subprocess.DEVNULL)
    return round(time.monotonic() - began, 2)


def main() -> None:
    """Runs each system's own script."""
    measure.options(__doc__)
    measure.keep("speed", "--help", {command: help_seconds(command) for command in SYSTEMS})
    rows = [list(COLUMNS.values()), ["---"] * len(COLUMNS)]
    for system in SYSTEMS:
        for line in measure.script(sys.executable, f"{system}_speed.py", *sys.argv[1:]):
            measure.keep("speed", f"{line['system']}: {line['case']}", line)
            if "rate" in line:
                rows.append([str(line.get(key, "")) for key in COLUMNS])
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


if __name__ == "__main__":
    main()
