"""The result of compressing a language model: a packed model, and the file that its back end makes of it."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from thinner.backends.export.verb import Exported
from thinner.backends.language import WeightsBackend
from thinner.core.errors import BudgetError, ThinnerError
from thinner.report.result import Result


@dataclass(frozen=True, repr=False)
class PackedResult(Result):
    """`model` runs in PyTorch on the very bytes that the file holds."""

    backend: WeightsBackend = field(kw_only=True)
    tokenizer: Any = field(kw_only=True)
    most_bytes: float = field(kw_only=True)

    def export(self, path: str | os.PathLike[str], *, overwrite: bool = False, **options: Any) -> Exported:
        """Write the served file. It holds the tokenizer that `compress` had, unless `tokenizer=` is one."""
        tokenizer = options.pop("tokenizer", self.tokenizer)
        if options:
            raise ThinnerError(
                f"A result for {self.backend.name} takes no {next(iter(options))}=. Leave it out."
            )
        self.backend.check_model(self.model, tokenizer)
        is_new = tokenizer is not self.tokenizer
        if is_new and (size := self.backend.size(self.model, tokenizer)) > self.most_bytes:
            raise BudgetError(
                f"With this tokenizer the file would take {size:,} bytes, past max_bytes. Pass tokenizer= to "
                "compress too, so that it is counted."
            )
        files = self.backend.write(self.model, tokenizer, Path(path), overwrite=overwrite)
        return Exported(files=list(map(str, files)), bytes=sum(file.stat().st_size for file in files))

    def write_served(self, folder: Path) -> None:
        """Add the served file to the draft of a saved folder. It is too large for `files`."""
        if self.tokenizer is not None or not self.backend.needs_tokenizer:
            self.export(folder / self.backend.file_name)
