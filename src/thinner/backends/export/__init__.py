"""Writing a model in a format that runs without its Python code."""
