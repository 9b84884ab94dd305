"""The files beside a model of transformers that say what is done with its outputs.

sentence-transformers lists its further modules, such as pooling and normalisation, in modules.json.
"""

import json
import logging
import shutil
from pathlib import Path

from torch import nn

from thinner.core.errors import brief, require
from thinner.graph.saving.folder import files_in, lies_inside

log = logging.getLogger(__name__)

_MODULES = "modules.json"
_SETTINGS = (_MODULES, "config_sentence_transformers.json", "sentence_*_config.json")


class Companions:
    """The companion files of a hub model or of a folder. An empty `origin` has none."""

    def __init__(self, origin: str) -> None:
        self.origin = origin

    def save_pretrained(self, folder: Path) -> None:
        """Copy the files into a folder."""
        try:
            source = self._fetch()
            if source is None:
                return
            names = [file.name for pattern in _SETTINGS for file in source.glob(pattern)]
            names += [f"{sub}/{name}" for sub in _module_folders(source) for name in files_in(source / sub)]
        except (OSError, ValueError, LookupError, TypeError) as error:
            log.warning(
                f"{self.origin} cannot be searched for files of sentence-transformers ({brief(error)}). "
                f"If it has any, copy {_MODULES} and the files that go with it into the folder."
            )
            return
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, folder / name)

    def _fetch(self) -> Path | None:
        """Return a folder that holds the files, if there are any."""
        if not self.origin:
            return None
        source = Path(self.origin).expanduser()
        if source.is_dir():
            return source if (source / _MODULES).is_file() else None
        hub, errors = require("huggingface_hub", "text"), require("huggingface_hub.errors", "text")
        try:
            source = Path(hub.hf_hub_download(self.origin, _MODULES)).parent
        except errors.RemoteEntryNotFoundError:
            return None
        patterns = [*_SETTINGS, *(f"{name}/*" for name in _module_folders(source))]
        return Path(hub.snapshot_download(self.origin, revision=source.name, allow_patterns=patterns))


def _module_folders(source: Path) -> list[str]:
    """List the further modules' folders. The transformer itself has the empty path, and is left out."""
    paths = (Path(module["path"]) for module in json.loads((source / _MODULES).read_bytes()))
    return [path.as_posix() for path in paths if path.parts and lies_inside(source, f"{path}/file")]


def has_config(model: nn.Module) -> bool:
    """Return whether the model is built from a config, and saved with it."""
    return hasattr(model, "save_pretrained") and hasattr(getattr(model, "config", None), "from_dict")
