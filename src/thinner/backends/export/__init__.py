"""Writing a model in a format that runs without its Python code."""

from thinner.backends.export.checked import Written, format_of, write

__all__ = ["Written", "format_of", "write"]
