"""From a command line to `Settings`, through absl's parser."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

from absl import flags

from tfdist.console import log
from tfdist.errors import UserError
from tfdist.settings import Settings, constants, flagfiles, registry, spelling, suggest
from tfdist.settings.fields import flag_text
from tfdist.settings.helping import help_text as help_text
from tfdist.settings.registry import FLAGS, SettingFlag

S = TypeVar("S", bound=Settings)

_parsed_here = False  # Tells an earlier command in this process from `app.run`.


@dataclasses.dataclass
class Parsed(Generic[S]):
    """A command line, taken apart."""

    settings: S
    positional: list[str]
    unknown: list[str]


def parse(
    settings_class: type[S],
    argv: Sequence[str],
    command: str,
    *,
    keep_unknown: bool = False,
    valued_elsewhere: Collection[str] = (),
) -> Parsed[S]:
    """Parses `argv` into `FLAGS` and into settings. Later flags win.

    If `app.run` has parsed the command line already, the script's own flags and positional arguments are left to it,
    and a value that the script has since put into `FLAGS` counts as given.

    Args:
        settings_class: The command's settings.
        argv: The arguments, without the program's name.
        command: Its name, for presets and messages.
        keep_unknown: Return the flags that nothing defines, for another `parse`, in place of refusing them.
        valued_elsewhere: Those of them that take a value.
    """
    global _parsed_here
    by_script = FLAGS.is_parsed() and not _parsed_here
    earlier = {} if _parsed_here else _set_by_script(settings_class)
    own = _fresh_flags(settings_class, unparse=_parsed_here)
    line = spelling.rewrite(
        argv, _vocabulary(settings_class, own, valued_elsewhere), command, keep_unknown=keep_unknown
    )
    constants.warn_if_unused(command, settings_class, line.files)
    for_absl = []
    with _as_user_error(command, settings_class):
        for name, text in line.known:
            if name in own and own[name] is not FLAGS[name]:
                own[name].parse(text)
            elif not by_script or isinstance(FLAGS[name], SettingFlag):
                for_absl.append(f"--{name}={text}")
            elif isinstance(value := FLAGS[name].value, str) and flagfiles.unquote(value) == text:
                FLAGS[name].value = text  # absl's own reading of flags.txt has left the quotes on.
        FLAGS([command, *for_absl, *([] if keep_unknown else line.unknown)])
        _parsed_here = not by_script
        for name, value in earlier.items():
            own[name].value, own[name].using_default_value = value, False
    registry.use_logging_flags()
    return Parsed(_settings(settings_class, own), [] if by_script else line.positional, line.unknown)


def parse_values(settings_class: type[Settings], argv: Sequence[str], command: str) -> dict[str, Any]:
    """The values of the flags in `argv`, without the defaults."""
    settings = parse(settings_class, argv, command).settings
    return {name: getattr(settings, name) for name in settings.given}


def from_keywords(settings_class: type[S], command: str, keywords: Mapping[str, Any]) -> S:
    """Settings from a function's arguments, checked as flags are. `FLAGS` is neither read nor changed."""
    own: dict[str, flags.Flag[Any]] = {name: SettingFlag(settings_class, name) for name in settings_class.flags()}
    private = flags.FlagValues()
    for name, flag in own.items():
        private[name] = flag
    argv = [
        f"--{name}={_keyword_text(name, value)}"
        for name, value in sorted(keywords.items(), key=lambda item: item[0] not in ("preset", "flagfile"))
        if value is not None or (name in own and registry.ValueParser(settings_class, name).optional)
    ]
    names = {spelling.normal(alias): name for alias, name in settings_class.spellings().items()}
    switches = {name for name, flag in own.items() if flag.boolean}
    line = spelling.rewrite(argv, spelling.Vocabulary(settings_class, names, switches), command)
    constants.warn_if_unused(command, settings_class, line.files)
    with _as_user_error(command, settings_class):
        private([command, *(f"--{name}={text}" for name, text in line.known), *line.unknown])
    return _settings(settings_class, own)


def _keyword_text(name: str, value: object) -> str:
    return ",".join(f"{key}={item}" for key, item in value.items()) if isinstance(value, Mapping) else flag_text(value)


def _set_by_script(settings_class: type[Settings]) -> dict[str, Any]:
    """The values that were assigned to `FLAGS`, and not parsed."""
    ours = [flag for name in settings_class.flags() if name in FLAGS and isinstance(flag := FLAGS[name], SettingFlag)]
    return {flag.name: flag.value for flag in ours if not flag.using_default_value and flag.value != flag.parsed}


def _fresh_flags(settings_class: type[Settings], *, unparse: bool) -> dict[str, flags.Flag[Any]]:
    """The flag of each setting. It is the script's, if that defines the name; a name of absl's own is shadowed."""
    registry.forget_others(settings_class)
    registry.define(settings_class)
    own = {
        name: SettingFlag(settings_class, name) if registry.is_absls(name) else FLAGS[name]
        for name in settings_class.flags()
    }
    if unparse:
        for flag in own.values():
            flag.unparse()
    return own


def _vocabulary(
    settings_class: type[Settings], own: dict[str, flags.Flag[Any]], valued_elsewhere: Collection[str]
) -> spelling.Vocabulary:
    names = {spelling.normal(name): name for name in FLAGS} | {name: name for name in FLAGS}
    for name, info in settings_class.flags().items():
        names[spelling.normal(name)] = name
        for alias in info.aliases:
            if alias not in FLAGS or isinstance(FLAGS[alias], SettingFlag) or registry.is_absls(alias):
                names |= {alias: name, spelling.normal(alias): name}
    switches = {name for name in FLAGS if own.get(name, FLAGS[name]).boolean}
    return spelling.Vocabulary(settings_class, names, switches, valued_elsewhere)


def _settings(settings_class: type[S], own: dict[str, flags.Flag[Any]]) -> S:
    given, defaults = {}, {}
    for name, flag in own.items():
        value = flag.value
        if not isinstance(flag, SettingFlag):
            if value is None:
                continue
            try:
                value = registry.ValueParser(settings_class, name).parse(flag_text(value))
            except ValueError as error:
                raise UserError(f"--{name}={flag_text(value)} is also a setting of tfdist, which {error}") from None
        if flag.present or not flag.using_default_value:
            given[name] = value
            if settings_class.flags()[name].inert:
                log.info(f"--{name} is accepted for old scripts and has no effect.")
        else:
            defaults[name] = value
    declared = settings_class.defaults()
    changed = {name: value for name, value in defaults.items() if value != declared[name]}
    # A script's own defaults rank as stored values do: above the class's, and below a checkpoint's.
    return settings_class(given=frozenset(given), inherited=frozenset(changed), **given, **changed)


@contextlib.contextmanager
def _as_user_error(command: str, settings_class: type[Settings]) -> Iterator[None]:
    try:
        yield
    except flags.UnrecognizedFlagError as error:
        known = [*settings_class.flags(), *(flag.name for flag in registry.script_flags()), "preset", "flagfile"]
        hint = suggest(error.flagname, known, "--")
        raise UserError(f"{command} has no flag --{error.flagname}.{hint} --help lists them all.") from None
    except flags.Error as error:
        raise UserError(str(error).removeprefix("flag ")) from None
