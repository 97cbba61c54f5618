"""Records what the tests of this folder compare with. Run it on the release, never on later code:

git worktree add ../release 8343f4d && cp -r tests/release ../release/tests
(cd ../release && python -m tests.release.record) && cp -r ../release/tests/release tests
"""

import json
import shutil
import socket
import tempfile
import typing
from pathlib import Path

import gymnasium
import numpy as np

import tfdist
from tests import helpers
from tests.release import probes, runs, script
from tfdist import cli

HERE = Path(__file__).parent
_LARGE = 600


def record_command(command):
    config = probes.parsed(command, *needed_flags(command))
    types = typing.get_type_hints(type(config))
    flags = {}
    for name, info in config.flags().items():
        flags[name] = {"type": probes.type_names(types[name]), "default": getattr(type(config), name)}
        flags[name] |= {key: getattr(info, key) for key in ("aliases", "choices") if getattr(info, key)}
    presets = {}
    lines = [f"--preset={path.stem}" for path in sorted((helpers.ROOT / "flags" / command).glob("*.txt"))]
    plain = settings_of(command, *needed_flags(command))
    for line in lines:
        presets[line] = {name: value for name, value in settings_of(command, line).items() if value != plain[name]}
    differences = {name: value for name, value in plain.items() if value != probes.values(config, [name])[name]}
    return {"needs": needed_flags(command), "flags": flags, "resolved": differences, "presets": presets}


def needed_flags(command):
    return {"ppo": ["--env_name=CartPole-v1"]}.get(command, [])


def settings_of(command, *argv):
    config = probes.settled(command, *argv)
    return probes.values(config, [name for name in config.flags() if name != "run_dir"])


def record_run(name, run, scratch):
    written, stored = scratch / name, runs.FOLDER / name
    helpers.tfdist(run.command, *run.argv, f"--{run.budget}={run.steps}", f"--run_dir={written}")
    store(written, stored)
    if run.seeded:
        (stored / runs.SEEDED).write_text(json.dumps({p.name: thin(p) for p in runs.prefixes(stored)}) + "\n")
    run_dir = runs.unpack(name, scratch / f"{name}_unpacked")
    config = probes.parsed(run.command, f"--flagfile={run_dir / 'flags.txt'}")
    facts = helpers.tfdist("inspect", run_dir, "--json").json()
    expected = {
        "flags": probes.values(config, sorted(config.given)),
        "fresh": probes.fresh_weights(run.command, *run.argv),
        "outputs": {prefix.name: runs.predict(run, prefix) for prefix in runs.prefixes(run_dir)},
        "inspect": facts | {"checkpoint": Path(facts["checkpoint"]).name, "settings": {}},
        "evaluate": sorted(runs.evaluate(run, run_dir)),
    }
    before = len(helpers.metrics(run_dir))
    runs.resume(run, run_dir)
    expected["resumed_step"] = tfdist.load_checkpoint(run_dir).step
    expected["metrics"] = sorted({key for line in helpers.metrics(run_dir)[before:] for key in line})
    return expected


def store(written, stored):
    shutil.copytree(written, stored, ignore=shutil.ignore_patterns(".*"))
    for path in stored.glob("events.*"):
        path.rename(path.with_name(path.name.replace(f".{socket.gethostname()}.", ".host.")))


def thin(prefix):
    """Takes the large arrays out of a checkpoint. Returns their shapes, and ranges of about their mean and std."""
    arrays, large = runs.read_bundle(prefix), {}
    for name in [name for name, array in arrays.items() if np.size(array) > _LARGE]:
        array = arrays.pop(name)
        mean, reach = float(array.mean()), 1.7 * float(array.std())
        large[name] = [array.shape, max(mean - reach, float(array.min())), mean + reach]
    runs.write_bundle(prefix, arrays)
    return large


def dump(name, tree):
    """JSON with a line for each item of the second level, so that it can be read."""
    blocks = []
    for key, items in tree.items():
        lines = ",\n".join(f"  {json.dumps(item)}: {json.dumps(value)}" for item, value in items.items())
        blocks.append(f"{json.dumps(key)}: {{\n{lines}\n}}")
    (HERE / name).write_text("{\n" + ",\n".join(blocks) + "\n}\n")


def main():
    shutil.rmtree(runs.FOLDER, ignore_errors=True)
    dump("commands.json", {command: record_command(command) for command in cli.COMMANDS})
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        script.train(scratch / "script", size=3)
        store(scratch / "script", runs.FOLDER / "script")
        environments = {"ids": sorted(name for name in gymnasium.registry if name.startswith("tfdist/"))}
        signatures = script.signatures(scratch / "script")
        script.train(scratch / "script", steps=5)
        arrays = {name: array.tolist() for name, array in tfdist.load_checkpoint(scratch / "script").arrays.items()}
        dump("interface.json", {"signatures": signatures, "environments": environments, "arrays": arrays})
        dump("runs.json", {name: record_run(name, run, scratch) for name, run in runs.RUNS.items()})


if __name__ == "__main__":
    main()
