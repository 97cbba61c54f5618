"""Records what the tests of this folder compare with. Run it once on each release, never on later code:

git worktree add ../release COMMIT && cp -r tests/release ../release/tests
(cd ../release && python -m tests.release.record COMMIT) && cp -r ../release/tests/release tests

It adds the runs that `runs.RELEASES` lists for that commit, and replaces the pins of names and flags.
"""

import json
import re
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import gymnasium
import numpy as np

import tfdist
from tests import helpers
from tests.release import probes, runs, script, sparse_script
from tfdist import cli

HERE = Path(__file__).parent
_LARGE = 600


def record_command(command):
    """What the command's page in docs/flags shows, and what a trainer made of its defaults."""
    config, flags = probes.parsed(command, *(needs := needed_flags(command))), {}
    for name, info in config.flags().items():
        flags[name] = {"default": getattr(type(config), name)}
        flags[name] |= {key: getattr(info, key) for key in ("aliases", "choices") if getattr(info, key)}
    presets = {}
    for path in sorted((helpers.ROOT / "flags" / command).glob("*.txt")):
        chosen = probes.command_line(command, f"--preset={path.stem}")
        presets[path.stem] = probes.values(chosen.resolve(), sorted(chosen.given))
    plain, declared = probes.values(probes.settled(command, *needs), flags), probes.values(config, flags)
    resolved = {name: value for name, value in plain.items() if value != declared[name] and name != "run_dir"}
    return {"needs": needs, "flags": flags, "resolved": resolved, "presets": presets}


def needed_flags(command):
    return ["--env_name=CartPole-v1"] if command in ("ppo", "a3c") else []


def documented(signatures):
    """Without the optional keyword-only parameters that no code in the manual names."""
    docs = helpers.ROOT / "docs"
    pages = "".join(page.read_text() for page in docs.glob("*.md"))
    code = [*re.findall(r"```.*?```|`[^`]+`", pages, re.DOTALL), *(x.read_text() for x in docs.glob("examples/*.py"))]
    words = set(re.findall(r"\w+", " ".join(code)))

    def shown(parameters):
        return [x for x in parameters if x[1] != "KEYWORD_ONLY" or len(x) == 2 or x[0] in words]

    return {name: shown(parameters) for name, parameters in signatures.items()}


def record_run(name, run, scratch):
    written, stored = scratch / name, runs.FOLDER / name
    helpers.tfdist(run.command, *run.argv, f"--{run.budget}={run.steps}", f"--run_dir={written}")
    store(written, stored)
    if run.seeded:
        (stored / runs.SEEDED).write_text(json.dumps({p.name: thin(p) for p in runs.prefixes(stored)}) + "\n")
    run_dir = runs.unpack(name, scratch / f"{name}_unpacked")
    sources = probes.command_line(run.command, f"--flagfile={run_dir / 'flags.txt'}")
    facts = helpers.tfdist("inspect", run_dir, "--json").json()
    expected = {
        "flags": probes.values(sources.resolve(), sorted(sources.given)),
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


def record_script(name, module, scratch, **settings):
    """Stores a script's run if no earlier release has. Gives the arrays after a resume."""
    if not (runs.FOLDER / name).exists():
        module.train(scratch / f"{name}_new", **settings)
        store(scratch / f"{name}_new", runs.FOLDER / name)
    module.train(run_dir := runs.unpack(name, scratch / name), steps=5)
    return {key: array.tolist() for key, array in tfdist.load_checkpoint(run_dir).arrays.items()}


def main(release):
    dump("commands.json", {command: record_command(command) for command in cli.COMMANDS})
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        interface = {
            "arrays": record_script("script", script, scratch, size=3),
            "sparse_arrays": record_script("sparse_script", sparse_script, scratch),
            "environments": {"ids": sorted(name for name in gymnasium.registry if name.startswith("tfdist/"))},
        }
        dump("interface.json", {"signatures": documented(script.signatures(scratch / "script")), **interface})
        new = {name: record_run(name, run, scratch) for name, run in runs.RELEASES[release].items()}
        dump("runs.json", json.loads((HERE / "runs.json").read_text()) | new)


if __name__ == "__main__":
    main(sys.argv[1])
