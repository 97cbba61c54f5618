"""What `--help` and the manual say about a command's flags."""

import inspect
import sys
import textwrap

from tfdist.settings import flagfiles, registry
from tfdist.settings.base import Settings
from tfdist.settings.registry import FLAGS


def describe_flags(settings_class: type[Settings]) -> list[tuple[str, str]]:
    """Each flag with its default, and its help. A command's own flags come before those that it inherits."""
    depth = {
        name: index
        for index, base in reversed(list(enumerate(settings_class.__mro__)))
        for name in inspect.get_annotations(base)
    }
    defaults = settings_class.defaults()
    rows = []
    for name, info in sorted(settings_class.flags().items(), key=lambda item: depth[item[0]]):
        text = info.help
        if info.choices:
            text += f" One of {', '.join(info.choices)}."
        if info.aliases:
            text += f" Also spelt {', '.join(f'--{alias}' for alias in info.aliases)}."
        if info.inert and "no effect" not in text.lower():
            text += " Accepted, with no effect."
        rows.append((flagfiles.flag_line(name, defaults[name]), text))
    return rows


def help_text(settings_class: type[Settings], command: str, usage: str, summary: str, *, full: bool = False) -> str:
    """What `--help` prints: the settings and the script's own flags. `--helpfull` adds those of every other module."""
    rows = [("--flagfile=FILE", "Read flags from a file, one a line. Later flags win.")]
    if presets := flagfiles.presets(command):
        rows.insert(0, ("--preset=NAME", f"Read a shipped flagfile: {', '.join(presets)}. Later flags win."))
    lines = [f"usage: {usage}", "", summary, ""]
    for flag, text in rows + describe_flags(settings_class):
        lines += _entry(flag, text)
    for module, defined in FLAGS.flags_by_module_dict().items():
        others = [flag for flag in defined if not isinstance(flag, registry.SettingFlag)]
        if others and (full or module in (sys.argv[0], "__main__")):
            lines += ["", f"{module}:"]
            for other in others:
                lines += _entry(flagfiles.flag_line(other.name, other.default), other.help)
    return "\n".join(lines)


def _entry(flag: str, text: str) -> list[str]:
    return [f"  {flag}", textwrap.fill(text, 100, initial_indent=" " * 6, subsequent_indent=" " * 6)]
