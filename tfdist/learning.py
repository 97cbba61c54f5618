"""`tfdist.learn`: any trainer as a function, from an environment to a model."""

import contextlib
import dataclasses
import pkgutil
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import gymnasium

from tfdist.cli import COMMANDS
from tfdist.cluster import spec
from tfdist.envs.user_code import live
from tfdist.errors import UserError
from tfdist.settings import arguments, suggest
from tfdist.tools.loading import load_model
from tfdist.training import interpreter, run_directory
from tfdist.training.config import STAMP, TrainingConfig
from tfdist.training.hooks import Hook
from tfdist.training.session import Session


def learn(
    trainer: str, env: str | Callable[..., gymnasium.Env] | None = None, *, hooks: Sequence[Hook] = (), **settings: Any
) -> Any:
    """Trains as the command `trainer` does, and returns the model. After Ctrl-C it saves, and returns that.

    Args:
        trainer: The name of a command that trains, such as "ppo".
        env: A Gymnasium id, a class, or a function that makes an environment.
        hooks: They run on the chief.
        **settings: Any of the command's flags. They win over `preset` and `flagfile`. `network` and `env_wrappers` may
            be the functions themselves, and `env_kwargs` a dict. Without `run_dir`, each call starts a new run.

    Returns:
        What `load_model` gives for the run's folder. A task of a cluster that is not its chief exits instead.

    Raises:
        UserError: The arguments cannot work.
        TfdistError: The run cannot go on. Its newest checkpoint is whole.
        KeyboardInterrupt: Ctrl-C came before there was anything to save.
    """
    settings_class = _settings_class(trainer)
    if not isinstance(hooks, Sequence):
        hooks = [hooks]
    if classes := [hook.__name__ for hook in hooks if isinstance(hook, type)]:
        raise UserError(f"hooks takes objects, not classes: write {classes[0]}()")
    settings = live.named(settings | _env_settings(trainer, settings_class, env, settings))
    config = arguments.from_keywords(settings_class, trainer, settings)
    if not getattr(config, "is_train", True):
        raise UserError("is_train=False trains nothing. tfdist.load_model loads a run.")
    function, witness = COMMANDS[trainer].function, _RunDirHook()
    handed_over = {flag: value for flag, value in settings.items() if _names_in(value)}
    with _in_a_folder(trainer, config) as config:
        if cluster := spec.resolve(config):
            interpreter.run(function, config, [*hooks, witness], _from_this_process(config) | _objects(settings))
            if cluster.me and not cluster.leads:
                sys.exit()
        else:
            pkgutil.resolve_name(function)(config.replace(**handed_over), [*hooks, witness])
    if witness.run_dir is None:
        raise KeyboardInterrupt
    return load_model(witness.run_dir, trust_code=True, **handed_over)


@contextlib.contextmanager
def _in_a_folder(trainer: str, config: TrainingConfig) -> Iterator[TrainingConfig]:
    """Gives a run without a folder a new one, since the environment may have been edited under the same name.

    The folder is made at once, so that calls side by side get one each, and is removed if nothing is written there.
    """
    if config.names_its_folder:
        yield config
        return
    pattern = f"runs/{trainer}/{STAMP}-seed{config.seed}"
    while True:
        folder = Path(pattern.replace(STAMP, run_directory.new_stamp(pattern)))
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise UserError(f"cannot use {folder} for the run: {error.strerror}") from None
        break
    try:
        yield config.overridden(run_dir=str(folder))
    finally:
        with contextlib.suppress(OSError):
            folder.rmdir()


class _RunDirHook(Hook):
    """Notes where the run is, which only the trainer knows."""

    run_dir: Path | None = None

    def end(self, session: Session) -> None:
        self.run_dir = session.run_dir


def _settings_class(trainer: str) -> type[TrainingConfig]:
    classes = {name: pkgutil.resolve_name(command.settings) for name, command in COMMANDS.items()}
    trainers = [name for name, settings_class in classes.items() if issubclass(settings_class, TrainingConfig)]
    if trainer not in trainers:
        raise UserError(f"the trainers are {', '.join(trainers)}, not {trainer!r}.{suggest(str(trainer), trainers)}")
    return classes[trainer]


def _env_settings(
    trainer: str, settings_class: type[TrainingConfig], env: object, settings: dict[str, Any]
) -> dict[str, Any]:
    """The flags that choose `env`."""
    if env is None:
        return {}
    if "env_name" not in settings_class.flags():
        raise UserError(f"{trainer} has a simulator of its own, and takes no environment")
    if "env_name" in settings:
        raise UserError("give the environment as env or as env_name, not both")
    # To UNREAL's command, a name without a type is a level of DeepMind Lab.
    return {"env_name": env} | ({"env_type": settings.get("env_type", "gym")} if trainer == "unreal" else {})


def _names_in(value: object) -> list[live.Name]:
    return [item for item in (value if isinstance(value, tuple) else [value]) if isinstance(item, live.Name)]


def _objects(settings: dict[str, Any]) -> dict[str, Any]:
    """The classes and functions among the settings, by name."""
    return {str(name): name.thing for value in settings.values() for name in _names_in(value)}


def _from_this_process(config: TrainingConfig) -> dict[str, Any]:
    """What else another process lacks: the ids that are registered here, and what the flags name in `__main__`."""

    def in_main(name: object) -> Any:
        module, _, attribute = str(name).rpartition(":")
        return getattr(sys.modules[module], attribute, None) if module == live.MAIN else None

    env_name, registered = getattr(config, "env_name", ""), {}
    for name, known in gymnasium.registry.items():
        known = dataclasses.replace(known, entry_point=in_main(known.entry_point) or known.entry_point)
        if name == env_name or interpreter.can_send(known):
            registered[name] = known
    names = [env_name, getattr(config, "network", ""), *getattr(config, "env_wrappers", ())]
    return {live.REGISTRY: registered} | {name: thing for name in names if (thing := in_main(name))}
