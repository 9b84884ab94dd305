"""llama.cpp's own programs, which must be on the PATH, and decoding through llama-cpp-python."""

import re
import subprocess
from pathlib import Path

import llama_cpp

from benchmarks import serving

CHUNK, IMATRIX_CHUNKS, PROMPT = 512, 16, 32


def _run(*words: object) -> str:
    done = subprocess.run(list(map(str, words)), check=True, capture_output=True, text=True, errors="replace")
    return done.stdout + done.stderr


def _over(text: Path, chunks: int) -> list[object]:
    return ["-f", text, "-c", CHUNK, "-b", CHUNK, "--chunks", chunks, "-t", 1]


def importance_matrix(model: Path, text: Path, out: Path) -> None:
    _run("llama-imatrix", "-m", model, *_over(text, IMATRIX_CHUNKS), "--no-ppl", "-o", out)


def quantize(model: Path, matrix: Path, kind: str, options: list[str], out: Path) -> None:
    _run("llama-quantize", "--imatrix", matrix, *options, model, out, kind, 1)


def save_logits(model: Path, text: Path, chunks: int, out: Path) -> None:
    _run("llama-perplexity", "-m", model, *_over(text, chunks), "--kl-divergence-base", out)


def divergence(model: Path, logits: Path) -> dict[str, float]:
    """The mean KL divergence from saved logits, the percentage of equal top tokens, and the perplexity."""
    options = ["-c", CHUNK, "-b", CHUNK, "-t", 1, "--kl-divergence"]
    printed = _run("llama-perplexity", "-m", model, "--kl-divergence-base", logits, *options)
    labels = {"kl": r"Mean +KLD", "same": "Same top p", "perplexity": r"Mean PPL\(Q\)"}
    return {name: float(re.findall(rf"{label} *: *([\d.]+)", printed)[0]) for name, label in labels.items()}


def one_token(model: Path) -> serving.Work:
    """Decoding one token after a prompt, on one thread."""
    served = llama_cpp.Llama(str(model), n_ctx=2 * PROMPT, n_threads=1, n_threads_batch=1, verbose=False)
    served.eval(list(range(PROMPT)))

    def work() -> None:
        served.n_tokens = PROMPT
        served.eval([PROMPT])

    return work
