"""A chat model, a translator and a speech recogniser."""

import csv
import io
import math
import subprocess
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import soundfile
import torch
import torch.nn.functional as F
import transformers
from scipy.signal import resample_poly
from torch import Tensor
from torchmetrics.functional.text import word_error_rate

from benchmarks.kinds.kind import Kind
from benchmarks.tasks import Inputs

_QUESTIONS = ("What is the capital of France?", "Explain in two sentences why the sky is blue.")


class Chat(Kind):
    """WikiText-2 in windows of 256 tokens, in the bfloat16 that the weights come in."""

    title, metric, fitted, tokens = "SmolLM2-135M-Instruct", "perplexity", 64, 32
    budget: ClassVar = {"params": 0.8}
    hidden = ("*.gate_proj", "*.up_proj")
    source = "HuggingFaceTB/SmolLM2-135M-Instruct"

    def load_model(self) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(self.source).eval()

    @cached_property
    def tokenizer(self) -> Any:
        return transformers.AutoTokenizer.from_pretrained(self.source)

    @cached_property
    def training(self) -> list[Inputs]:
        return [_unpadded(ids) for ids in self._windows("valid.txt", 256)]

    @property
    def example(self) -> Inputs:
        return _unpadded(self.training[0]["input_ids"][:, :32])

    def score(self, model: Any) -> float:
        losses = [float(model(ids, labels=ids).loss) for ids in self._windows("test.txt", 32)]
        return math.exp(sum(losses) / len(losses))

    def answers(self, model: Any) -> list[str]:
        found = []
        for question in _QUESTIONS:
            turn = [{"role": "user", "content": question}]
            prompt = self.tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
            ids = model.generate(**prompt, max_new_tokens=40, do_sample=False)
            found.append(
                self.tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
            )
        return found

    def _windows(self, name: str, count: int) -> tuple[Tensor, ...]:
        """So many from all over the file."""
        text = (self.folder / "wikitext2" / name).read_text(encoding="utf-8")
        windows = torch.tensor(self.tokenizer(text, verbose=False)["input_ids"]).unfold(0, 256, 256)
        return windows[
            torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))[:count]
        ].split(1)


class Translation(Kind):
    """The sentences of SST-2 into German, scored by the loss on the original's translations."""

    title, metric, fitted = "t5-small", "loss", 64
    budget: ClassVar = {"macs": 0.7}
    hidden = ("*.wi",)
    source = "google-t5/t5-small"

    def load_model(self) -> Any:
        return transformers.AutoModelForSeq2SeqLM.from_pretrained(self.source).eval()

    @cached_property
    def tokenizer(self) -> Any:
        return transformers.AutoTokenizer.from_pretrained(self.source)

    @cached_property
    def training(self) -> list[Inputs]:
        return [
            {key: value[start : start + 8] for key, value in batch.items()}
            for batch in self._translated("train.tsv", 1024)
            for start in range(0, 64, 8)
        ]

    @cached_property
    def test(self) -> list[dict[str, Tensor]]:
        return self._translated("dev.tsv", 256)

    def score(self, model: Any) -> float:
        losses = []
        for batch in self.test:
            logits, wanted = model(**batch).logits[:, :-1], batch["decoder_input_ids"][:, 1:]
            real = batch["decoder_attention_mask"][:, 1:].bool()
            losses.append(F.cross_entropy(logits[real], wanted[real], reduction="none"))
        return float(torch.cat(losses).mean())

    def answers(self, model: Any) -> list[str]:
        prompt = self._encode(["The film is long, but the actors are very good."])
        return self.tokenizer.batch_decode(
            model.generate(**prompt, max_new_tokens=40), skip_special_tokens=True
        )

    def _encode(self, sentences: list[str]) -> dict[str, Tensor]:
        texts = [f"translate English to German: {sentence}" for sentence in sentences]
        return dict(self.tokenizer(texts, padding=True, return_tensors="pt"))

    def _translated(self, name: str, count: int) -> list[dict[str, Tensor]]:
        sentences, batches = _sentences(self.folder, name)[:count], []
        for start in range(0, count, 64):
            source = self._encode(sentences[start : start + 64])
            ids = self.model.generate(**source, max_new_tokens=40, num_beams=1)
            real = (ids != self.tokenizer.pad_token_id).long().index_fill(1, torch.tensor([0]), 1)
            batches.append(source | {"decoder_input_ids": ids, "decoder_attention_mask": real})
        return batches


class Speech(Kind):
    """The sentences of SST-2 in the synthetic voice of espeak-ng, which must be installed."""

    title, metric, fitted, tokens = "whisper-tiny", "word error rate", 48, 32
    budget: ClassVar = {"speedup": 1.3}
    source = "openai/whisper-tiny"

    def load_model(self) -> Any:
        model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(self.source).eval()
        model.generation_config.update(language="en", task="transcribe", forced_decoder_ids=None)
        return model

    @cached_property
    def processor(self) -> Any:
        return transformers.AutoProcessor.from_pretrained(self.source)

    @cached_property
    def recordings(self) -> list[dict[str, Tensor]]:
        return [self._spoken(sentence) for sentence in _sentences(self.folder, "train.tsv")[:112]]

    @cached_property
    def training(self) -> list[Inputs]:
        batches: list[Inputs] = []
        for heard in self.recordings:
            ids = self.model.generate(**heard, max_new_tokens=40, return_dict_in_generate=True).sequences
            batches.append(heard | {"decoder_input_ids": ids[:, :-1]})
        return batches

    def score(self, model: Any) -> float:
        sentences, plain = _sentences(self.folder, "dev.tsv")[:48], self.processor.tokenizer.normalize
        written = [plain(self._transcript(model, sentence)) for sentence in sentences]
        return 100 * float(word_error_rate(written, list(map(plain, sentences))))

    def answers(self, model: Any) -> list[str]:
        return [self._transcript(model, "The film is long, but the actors are very good.")]

    def _transcript(self, model: Any, sentence: str) -> str:
        ids = model.generate(**self._spoken(sentence), max_new_tokens=40)
        return self.processor.decode(ids[0], skip_special_tokens=True)

    def _spoken(self, sentence: str) -> dict[str, Tensor]:
        command = ["espeak-ng", "-v", "en-us", "-s", "150", "--stdin", "--stdout"]
        sound = subprocess.run(command, input=sentence.encode(), capture_output=True, check=True).stdout
        samples, rate = soundfile.read(io.BytesIO(sound))
        return dict(
            self.processor(resample_poly(samples, 16_000, rate), sampling_rate=16_000, return_tensors="pt")
        )


def _unpadded(ids: Tensor) -> dict[str, Tensor]:
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _sentences(folder: Path, name: str) -> list[str]:
    """Those of 10 to 24 words."""
    with (folder / "sst2" / name).open(encoding="utf-8", newline="") as file:
        rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        return [row["sentence"] for row in rows if 10 <= len(row["sentence"].split()) <= 24]
