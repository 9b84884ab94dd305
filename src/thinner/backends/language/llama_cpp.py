"""llama.cpp as a back end. Files need only the `gguf` package, and timing needs `llama-cpp-python`."""

import logging
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

from torch import nn

from thinner.backends.backend import BACKENDS
from thinner.backends.language.base import WeightsBackend
from thinner.backends.language.families import family_of
from thinner.backends.language.gguf_file import check_settings, write_gguf
from thinner.backends.language.gguf_tokenizer import Vocabulary
from thinner.core.errors import ThinnerError, require
from thinner.core.files import cache_folder, publish
from thinner.core.timing import Stopwatch
from thinner.nn.weight_formats import F16, GGML, FloatFormat, WeightFormat

_TIMES = {"F16": 1.0, "Q8_0": 0.67, "Q6_K": 0.55, "Q5_1": 0.75, "Q5_0": 0.71, "Q5_K": 0.64, "Q4_1": 0.69}
_TIMES |= {"Q4_0": 0.44, "IQ4_NL": 0.44, "IQ4_XS": 0.65, "Q4_K": 0.40, "Q3_K": 0.62, "Q2_K": 0.39}
"""The time of a weight on x86, by `benchmarks.language.formats`. It only ranks the types."""
_TOKEN_BYTES, _TEMPLATE_BYTES = 48, 4096
"""The room that is kept for a tokenizer that is yet to be given."""
_PROMPT = 16
"""Decoding is timed after so many tokens."""


class LlamaCpp(WeightsBackend):
    """Writes GGUF files with a type for each tensor, and times them on the CPU."""

    name, suffix, file_name = "llama.cpp", ".gguf", "model.gguf"
    command = ("llama-cli", "-m")
    formats, needs_tokenizer = GGML, True
    ways = ("channels", "blocks", "vocabulary")

    @property
    def version(self) -> str:
        return f"llama-cpp-python {_library().__version__}" if not self.why_untimed() else super().version

    def device(self, model: nn.Module) -> str:
        return "cpu"

    def plain(self, model: nn.Module) -> FloatFormat:
        return F16

    def check_model(self, model: nn.Module, tokenizer: Any) -> None:
        require("gguf", "gguf")
        check_settings(model)
        self.vocabulary(model, tokenizer)

    def vocabulary(self, model: Any, tokenizer: Any) -> Vocabulary | None:
        """Return the tokenizer as llama.cpp would read it, if there is one."""
        return None if tokenizer is None else Vocabulary(tokenizer, model.config.vocab_size)

    def tokens_for(self, model: nn.Module, tokenizer: Any, used: Collection[int]) -> list[int]:
        if not (vocabulary := self.vocabulary(model, tokenizer)):
            raise ThinnerError("Cutting the vocabulary needs the model's tokenizer. Pass it as tokenizer=.")
        return vocabulary.needed_for(used)

    def relative_time(self, format: WeightFormat) -> float:
        return _TIMES[format.name]

    def size(self, model: nn.Module, tokenizer: Any) -> int:
        with _scratch_file(model, self.vocabulary(model, tokenizer), weights=False) as file:
            size = file.stat().st_size
        rows: Any = model.get_submodule(family_of(model).table).rows
        return size if tokenizer is not None else size + _TOKEN_BYTES * rows + _TEMPLATE_BYTES

    def write(self, model: nn.Module, tokenizer: Any, path: Path, *, overwrite: bool = False) -> list[Path]:
        if path.suffix.lower() != self.suffix:
            raise ThinnerError(f"This result is a file for llama.cpp. Name it {path.stem}{self.suffix}.")
        if tokenizer is None:
            raise ThinnerError("A GGUF file holds the model's tokenizer. Pass it as tokenizer=.")
        vocabulary = self.vocabulary(model, tokenizer)
        return publish(path, lambda draft: write_gguf(model, vocabulary, draft), overwrite)[0]

    def why_untimed(self) -> str:
        if find_spec("llama_cpp"):
            return ""
        return 'Timing needs llama-cpp-python. In a checkout of thinner, run: pip install ".[llama-cpp]"'

    @contextmanager
    def decoding(self, model: nn.Module, *, mock: bool) -> Iterator[Stopwatch]:
        with _scratch_file(model, None, weights=not mock) as file, decoding(file, self.threads) as stopwatch:
            yield stopwatch


BACKENDS.add(LlamaCpp.name, LlamaCpp)


@contextmanager
def decoding(file: Path, threads: int) -> Iterator[Stopwatch]:
    """Open a file, and yield a function that decodes one token after a prompt, and gives the seconds."""
    library = _library()
    library.llama_backend_init()
    loading, running = library.llama_model_default_params(), library.llama_context_default_params()
    loading.n_gpu_layers = 0
    running.n_threads = running.n_threads_batch = threads
    running.n_ctx = running.n_batch = running.n_ubatch = 2 * _PROMPT
    with ExitStack() as stack:
        if model := library.llama_model_load_from_file(bytes(file), loading):
            stack.callback(library.llama_model_free, model)
        if not (context := model and library.llama_init_from_model(model, running)):
            raise ThinnerError(
                "llama.cpp cannot load this model. Upgrade llama-cpp-python, or free some memory."
            )
        stack.callback(library.llama_free, context)
        tokens = (library.llama_token * _PROMPT)(*range(_PROMPT))

        def decode(count: int) -> float:
            library.llama_memory_seq_rm(library.llama_get_memory(context), 0, _PROMPT, -1)
            start = time.perf_counter()
            if failure := library.llama_decode(context, library.llama_batch_get_one(tokens, count)):
                raise ThinnerError(f"llama.cpp failed to decode, with code {failure}. Free some memory.")
            return time.perf_counter() - start

        decode(_PROMPT)
        yield lambda: decode(1)


@contextmanager
def _scratch_file(model: nn.Module, vocabulary: Vocabulary | None, *, weights: bool) -> Iterator[Path]:
    """The file lies in the cache, since the folder for temporary files is often in memory."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=cache_folder()) as folder:
        write_gguf(model, vocabulary, file := Path(folder, LlamaCpp.file_name), weights=weights)
        yield file


def _library() -> ModuleType:
    library = require("llama_cpp", "llama-cpp")
    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    return library
