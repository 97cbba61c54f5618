"""The flags of every command that reads a checkpoint."""

import dataclasses

from tfdist.errors import UserError
from tfdist.settings.base import Settings
from tfdist.settings.fields import flag


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadingSettings(Settings):
    """They describe one reading of a file, so a resume does not keep them."""

    rename: tuple[str, ...] = flag(
        (), "OLD=NEW,...: read the checkpoint's variables whose names begin with OLD as NEW.", per_task=True
    )
    ignore_unused: bool = flag(False, "Go on although the network leaves weights of the checkpoint out.", per_task=True)
    trust_code: bool = flag(
        False, "Import the modules that the checkpoint names, although you have not trained with them.", per_task=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.rename, str) and (wrong := [pair for pair in self.rename if pair.count("=") != 1]):
            raise UserError(f"--rename={wrong[0]}: write OLD=NEW, and commas between several")
