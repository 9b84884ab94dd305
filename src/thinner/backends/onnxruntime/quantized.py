"""The int8 form of a result, which only a file holds."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thinner.backends.export import Written
from thinner.backends.export.formats import conditions_of, input_shapes, open_session
from thinner.backends.export.report import Exported
from thinner.backends.export.verb import export_with
from thinner.core.errors import ThinnerError


@dataclass(frozen=True)
class Quantized:
    """The ONNX file that was timed and scored."""

    content: bytes
    weights: str = ""
    """The digest of the model that it was made from."""

    def export(self, path: Path, *, overwrite: bool = False, **options: Any) -> Exported:
        """Write the file as it is."""
        if path.suffix.lower() != ".onnx" or any(value for key, value in options.items() if key != "data"):
            raise ThinnerError(
                "An int8 result exports the very .onnx file that was timed and scored, so it takes no other "
                "format, opset, axes or names. For those, export its float model with thinner.export."
            )

        def write(draft: Path) -> Written:
            draft.write_bytes(self.content)
            session = open_session(self.content)
            names = [output.name for output in session.get_outputs()]
            return Written(input_shapes(session), names, [], 0.0, conditions_of(session))

        return export_with(write, path, overwrite)
