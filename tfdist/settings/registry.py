"""Settings as absl flags in `flags.FLAGS`, beside those that a script defines itself."""

import functools
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Any

from absl import flags, logging

from tfdist.console import log
from tfdist.settings.base import Settings
from tfdist.settings.fields import flag_text

FLAGS = flags.FLAGS
_KINDS = {bool: "true or false", int: "a whole number", float: "a number"}


class ValueParser(flags.ArgumentParser[Any]):
    """Parses the text of a flag as its field's annotation says."""

    def __init__(self, settings_class: type[Settings], name: str) -> None:
        annotation = _annotations(typing.cast(type, settings_class))[name]
        is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
        options = typing.get_args(annotation) if is_union else (annotation,)
        self.optional = types.NoneType in options
        self.many = typing.get_origin(options[0]) is tuple
        self.kind = typing.get_args(options[0])[0] if self.many else options[0]
        self._choices = {choice.lower(): choice for choice in settings_class.flags()[name].choices}

    def parse(self, argument: Any) -> Any:
        if not isinstance(argument, str):
            return argument
        if self.optional and argument in ("", "None"):
            return None
        try:
            if self.many:
                return tuple(self._one(item.strip()) for item in argument.split(",") if item.strip())
            return self._one(argument)
        except ValueError:
            raise ValueError(f"must be {self.flag_type()}") from None

    def _one(self, text: str) -> Any:
        if self.kind is bool:
            return flags.BooleanParser().parse(text)
        if self.kind is int and not text.lstrip("+-").isdigit():  # A budget is often typed as 1e6.
            if not float(text).is_integer():
                raise ValueError(text)
            return int(float(text))
        return self.kind(self._choices.get(text.lower(), text))

    def flag_type(self) -> str:
        word = _KINDS.get(self.kind, "text")
        return f"a comma-separated list, each item {word}" if self.many else word


class _Serializer(flags.ArgumentSerializer[Any]):
    def serialize(self, value: Any) -> str:
        return flag_text(value)


class SettingFlag(flags.Flag[Any]):
    """The flag of one field. A script that later defines the same name takes it over.

    Attributes:
        parsed: The value that the command line gave. Any other value is the script's doing.
    """

    def __init__(self, settings_class: type[Settings], name: str) -> None:
        parser = ValueParser(settings_class, name)
        super().__init__(
            parser,
            _Serializer(),
            name,
            None,
            settings_class.flags()[name].help,
            boolean=parser.kind is bool and not parser.many,
            allow_override=True,
            allow_using_method_names=True,
        )
        self.settings_class = settings_class
        self.value = self.default = self.parsed = settings_class.defaults()[name]
        self.default_as_str = repr(flag_text(self.default))

    def parse(self, argument: Any) -> None:
        super().parse(argument)
        self.parsed = self.value


@functools.cache
def _annotations(settings_class: type) -> dict[str, Any]:
    return typing.get_type_hints(settings_class)


def define(settings_class: type[Settings], module: str | None = None) -> None:
    """Puts a class's flags and their aliases into `FLAGS`, except those that a script or absl has defined."""
    for name, info in settings_class.flags().items():
        for spelling in (name, *info.aliases):
            if spelling in FLAGS and _is_of_another(FLAGS[spelling], settings_class):
                delattr(FLAGS, spelling)
        if name not in FLAGS:
            flags.DEFINE_flag(SettingFlag(settings_class, name), module_name=module or settings_class.__module__)
        for alias in info.aliases:
            if alias not in FLAGS and isinstance(FLAGS[name], SettingFlag):
                FLAGS[alias] = FLAGS[name]


def forget_others(settings_class: type[Settings]) -> None:
    """Removes the flags of every other class, so that a command refuses those of another."""
    for name in list(FLAGS):
        if _is_of_another(FLAGS[name], settings_class):
            delattr(FLAGS, name)


def _is_of_another(flag: flags.Flag[Any], settings_class: type[Settings]) -> bool:
    return isinstance(flag, SettingFlag) and flag.settings_class is not settings_class


def is_absls(name: str) -> bool:
    """Whether every absl program has this flag."""
    return name in FLAGS and (FLAGS.find_module_defining_flag(name) or "").startswith("absl.")


def script_flags() -> list[flags.Flag[Any]]:
    """The flags that a script and its modules define with `flags.DEFINE_*`."""
    unique = dict.fromkeys(FLAGS[name] for name in FLAGS if not is_absls(name))
    return [flag for flag in unique if not isinstance(flag, SettingFlag)]


def script_arguments() -> Iterator[tuple[str, str]]:
    """The name and text of each of those that the command line gave. A multi-flag comes once for each value."""
    for flag in script_flags():
        if not flag.present or flag.value is None:
            continue
        if flag.boolean:
            yield flag.name, str(flag.value)
        elif flag.serializer:
            for text in f"\n{flag.serialize()}".split(f"\n--{flag.name}=")[1:]:
                yield flag.name, text


def unused_by(settings: Settings) -> list[str]:
    """The flags that were parsed for a class of settings, and that these settings were built without."""
    parsed = dict.fromkeys(flag for name in FLAGS if isinstance(flag := FLAGS[name], SettingFlag) and flag.present)
    return [
        flag.name
        for flag in parsed
        if flag.settings_class is type(settings)
        and flag.name not in settings.given
        and getattr(settings, flag.name) == flag.default != flag.value
    ]


def snapshot() -> dict[str, tuple[Any, int]] | None:
    """What a process that is not a fork needs to have this one's flags, since it parses nothing."""
    if not FLAGS.is_parsed():
        return None
    wanted = set(script_flags())
    kept = {name: FLAGS[name] for name in FLAGS if FLAGS[name] in wanted or not FLAGS[name].using_default_value}
    return {name: (flag.value, flag.present) for name, flag in kept.items()}


def adopt(parent: Mapping[str, tuple[Any, int]] | None) -> None:
    """Takes over a `snapshot`. A flag that no module has defined here yet keeps its value when one does."""
    if parent is None or FLAGS.is_parsed():
        return
    FLAGS.mark_as_parsed()
    for name, (value, present) in parent.items():
        if name not in FLAGS:
            FLAGS[name] = flags.Flag(
                flags.ArgumentParser(), None, name, None, "", allow_override=True, allow_using_method_names=True
            )
        FLAGS[name].value, FLAGS[name].present, FLAGS[name].using_default_value = value, present, False
    use_logging_flags()


def use_logging_flags() -> None:
    """Routes logging through absl, as `app.run` does, if any of its flags was given. `--verbosity` reaches tfdist's."""
    given = {flag.name for flag in FLAGS.get_flags_for_module(logging) if flag.present}
    if given:
        logging.use_absl_handler()
    if "verbosity" in given:
        log.setLevel(logging.converter.absl_to_standard(logging.get_verbosity()))
