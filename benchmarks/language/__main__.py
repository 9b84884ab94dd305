"""thinner's GGUF files beside llama.cpp's own at the same bytes, judged by `llama-perplexity`.

Both are calibrated on WikiText-2's validation text. Files and scores are kept, so that a run can be resumed.
"""

import argparse
import csv
import inspect
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers

import thinner
from benchmarks import serving
from benchmarks.arguments import add_names, benchmark_parser
from benchmarks.language import tools
from benchmarks.results import Results, cell, markdown_table
from benchmarks.trial import seconds
from thinner.backends.language import LlamaCpp
from thinner.compression.language.decoder import Decoder
from thinner.compression.language.design import Cuts, Design
from thinner.nn.weight_formats import F16

RIVALS = {
    "IQ4_NL": ("IQ4_NL", []),
    "Q4_K_M": ("Q4_K_M", []),
    "Q4_0-pure": ("Q4_0", ["--token-embedding-type", "q4_0"]),
}
"""The type and the options with which llama.cpp makes each file, from an importance matrix."""
CHUNKS = {"prose": 12, "chat": 4, "code": 4}
COLUMNS = {
    "MB": ("megabytes", "{:.1f}"),
    "Speed": ("speed", "{:.2f}"),
    "KL, prose": ("prose kl", "{:.4f}"),
    "Same top token": ("prose same", "{:.1f}"),
    "Perplexity": ("prose perplexity", "{:.2f}"),
    "KL, chat": ("chat kl", "{:.4f}"),
    "KL, code": ("code kl", "{:.4f}"),
    "CPU seconds": ("seconds", "{:.0f}"),
}


@dataclass
class Files:
    """The files of one model, each made on first use."""

    name: str
    data: Path
    folder: Path

    @cached_property
    def model(self) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(self.name).eval()

    @cached_property
    def tokenizer(self) -> Any:
        return transformers.AutoTokenizer.from_pretrained(self.name)

    def kept(self, name: str, make: Callable[[Path], object]) -> Path:
        if not (file := self.folder / name).exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            make(draft := file.with_stem(f"{file.stem}-draft"))
            draft.replace(file)
        return file

    def original(self) -> Path:
        def write(path: Path) -> None:
            decoder = Decoder(self.model)
            plain = Design(Cuts(), dict.fromkeys(decoder.shapes, F16)).build(decoder)
            for name, values in plain.named_parameters():
                layer, _, kind = name.rpartition(".")
                values.copy_(
                    F16.encode(decoder.matrix(layer)) if kind == "blocks" else self.model.get_parameter(name)
                )
            LlamaCpp().write(plain, self.tokenizer, path, overwrite=True)

        return self.kept("F16.gguf", write)

    def rival(self, name: str) -> Path:
        measure = partial(tools.importance_matrix, self.original(), self.data / "wikitext2" / "valid.txt")
        matrix = self.kept("imatrix.gguf", measure)
        return self.kept(f"{name}.gguf", partial(tools.quantize, self.original(), matrix, *RIVALS[name]))

    def logits(self, kind: str) -> Path:
        text = self.data / "wikitext2" / "test.txt"
        if kind != "prose":
            written = self._chats if kind == "chat" else partial(inspect.getsource, argparse.HelpFormatter)
            text = self.kept(f"{kind}.txt", lambda path: path.write_text(written(), encoding="utf-8"))
        return self.kept(f"{kind}.logits", partial(tools.save_logits, self.original(), text, CHUNKS[kind]))

    def _chats(self) -> str:
        """The original's answers about film reviews, of which thinner's own requests have only one."""
        with (self.data / "sst2" / "dev.tsv").open(encoding="utf-8", newline="") as file:
            rows = islice(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE), 32)
            turns = [[{"role": "user", "content": f"Explain this remark: {row['sentence']}"}] for row in rows]
        options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
        prompts = self.tokenizer.apply_chat_template(
            turns, **options, tokenizer_kwargs={"padding_side": "left"}
        )
        torch.manual_seed(0)
        answers = self.model.generate(**prompts, max_new_tokens=96, do_sample=True)
        return "\n".join(self.tokenizer.batch_decode(answers, skip_special_tokens=True))

    def ours(self, names: list[str], **budget: Any) -> float:
        """Make a file for each value of a budget, in one call, and return its seconds."""
        text = (self.data / "wikitext2" / "valid.txt").read_text(encoding="utf-8")
        windows = torch.tensor(self.tokenizer(text, verbose=False)["input_ids"]).unfold(0, 256, 256).split(4)
        results, taken = seconds(
            partial(thinner.compress, self.model, windows, runtime="llama.cpp", threads=1, **budget)
        )
        for name, result in zip(names, results, strict=True):
            print(result, file=sys.stderr)
            result.export(self.folder / f"thinner-{name}.gguf")
        return taken

    def speeds(self, paths: Iterable[Path]) -> list[float]:
        return serving.speedups(tools.one_token(self.original()), [*map(tools.one_token, paths)])


@torch.no_grad()
def main() -> None:
    parser = benchmark_parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--files", type=Path, required=True, help="a folder in which to keep the files")
    add_names(parser, "--rivals", RIVALS)
    add_names(parser, "--texts", CHUNKS)
    parser.add_argument("--faster", type=float, help="also ask for so many times the first rival's speed")
    parser.add_argument("--time", action="store_true", help="time the files in turn, on an idle machine")
    options = parser.parse_args()
    files = Files(options.model, options.data, options.files / Path(options.model).name)
    results = Results(options.results or files.folder / "results.json", keys=("model", "file"))

    def update(name: str, **fields: float) -> None:
        keys = {"model": options.model, "file": name}
        results.add(**next(iter(results.find(**keys)), keys) | fields)

    if lacking := [name for name in options.rivals if not (files.folder / f"thinner-{name}.gguf").exists()]:
        sizes = [files.rival(name).stat().st_size for name in lacking]
        update(f"thinner-{lacking[0]}", seconds=files.ours(lacking, max_bytes=sizes))
    paths = {name: files.folder / f"{name}.gguf" for r in options.rivals for name in (r, f"thinner-{r}")}
    if options.faster:
        paths["thinner-faster"] = files.folder / "thinner-faster.gguf"
        if not paths["thinner-faster"].exists():
            speedup = round(options.faster * files.speeds([files.rival(options.rivals[0])])[0], 2)
            update("thinner-faster", asked=speedup, seconds=files.ours(["faster"], speedup=[speedup]))
    for name, path in paths.items():
        update(name, megabytes=path.stat().st_size / 1e6)
        for kind in options.texts:
            if f"{kind} kl" not in results.find(model=options.model, file=name)[0]:
                update(
                    name, **{f"{kind} {k}": v for k, v in tools.divergence(path, files.logits(kind)).items()}
                )
    if options.time:
        for name, speed in zip(paths, files.speeds(paths.values()), strict=True):
            update(name, speed=speed)
    rows = [row for name in paths for row in results.find(model=options.model, file=name)]
    print(
        markdown_table(
            ["File", *COLUMNS], [[r["file"], *(cell(r, *c) for c in COLUMNS.values())] for r in rows]
        )
    )


if __name__ == "__main__":
    main()
