"""The time of one decoded token in llama.cpp for each type of weight, as a share of the 16-bit file's.

The model is a Llama of 150 million weights, all of one type, on one thread. The planner's table is this.
"""

import statistics
from contextlib import ExitStack

import numpy as np
import torch
import transformers

from benchmarks.results import markdown_table
from thinner.backends.language import LlamaCpp
from thinner.compression.language.decoder import Decoder
from thinner.compression.language.design import Cuts, Design
from thinner.core.timing import time_in_turn
from thinner.nn.weight_formats import F16, GGML


@torch.no_grad()
def main() -> None:
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 10, "vocab_size": 16384}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=16, tie_word_embeddings=True)
    decoder, formats = Decoder(transformers.LlamaForCausalLM(config)), [F16, *GGML]
    with ExitStack() as stack:
        models = (Design(Cuts(), dict.fromkeys(decoder.shapes, each)).build(decoder) for each in formats)
        stopwatches = [stack.enter_context(LlamaCpp().decoding(model, mock=True)) for model in models]
        times = np.hstack([time_in_turn(stopwatches) for _ in range(3)])
    rows = [
        [
            each.name,
            f"{8 * each.block_bytes / each.block:.2f}",
            f"{statistics.median(seconds / times[0]):.2f}",
        ]
        for each, seconds in zip(formats, times, strict=True)
    ]
    print(markdown_table(["Type", "Bits", "Time"], rows))


if __name__ == "__main__":
    main()
