"""Games until the stand-in is won 90% of the time: after a transfer, and from scratch with the same flags.

    python benchmarks/source_game_transfer.py model/20200831-113739_mini --difficulty=7

Each run has an entry in results/source_game_transfer.json. `games` is null for a run that used up `--max_iters` first.
Further flags go to `tfdist source_game`.
"""

import argparse
import contextlib
import io
import tempfile
from typing import Any

from measure import keep

import tfdist
from tfdist.settings import arguments
from tfdist.thought_sc2.legacy import WIN_RATE_TAG
from tfdist.thought_sc2.source_game.config import SourceGameConfig
from tfdist.thought_sc2.source_game.trainer import SourceGame

TARGET = 0.9
WINDOW = 3  # One iteration of 100 games can pass by luck.


class StopAtTarget(tfdist.Hook):
    """Stops once the last `WINDOW` iterations together reach the target. All of their games count."""

    def __init__(self) -> None:
        self.rates: list[float] = []
        self.games: int | None = None

    def after_run(self, session: tfdist.Session, report: tfdist.Report) -> None:
        self.rates.append(report.scalars[WIN_RATE_TAG])
        if round(sum(self.rates[-WINDOW:]) / WINDOW, 6) >= TARGET:
            self.games = report.extras["games"]
            session.request_stop()


def measure(flags: list[str]) -> dict[str, Any]:
    """One run in this process."""
    hook, quiet = StopAtTarget(), io.StringIO()
    with tempfile.TemporaryDirectory() as run_dir, contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
        argv = ["--preset=stand_in", "--num_workers=0", "--num_threads=1", f"--run_dir={run_dir}", *flags]
        tfdist.train(SourceGame, arguments.parse(SourceGameConfig, argv, "source_game").sources, hooks=[hook])
    return {"games": hook.games, "win_rates": hook.rates}


def main() -> None:
    """Runs every start with every seed."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("checkpoint", help="a thought-game checkpoint")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--starts", nargs="+", choices=["transfer", "scratch"], default=["transfer", "scratch"])
    options, flags = parser.parse_known_args()
    # The same network either way.
    layers = tfdist.load_model(options.checkpoint).config
    starts = {
        "transfer": [f"--restore_model_path={options.checkpoint}"],
        "scratch": [f"--{name}={getattr(layers, name)}" for name in ("network", "use_bn", "use_sep_net")],
    }
    for start in options.starts:
        for seed in options.seeds:
            result = measure([*starts[start], f"--seed={seed}", *flags])
            keep("source_game_transfer", " ".join([start, f"--seed={seed}", *flags]), result)


if __name__ == "__main__":
    main()
