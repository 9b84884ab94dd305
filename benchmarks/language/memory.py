"""The peak memory and the time of the command line on a random Llama, beside the bytes of its weights.

Further options go to the command.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

SIZES = {
    "135M": {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
    },
    "1B": {
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 18,
        "num_attention_heads": 32,
    },
    "7B": {
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
    },
}
MAKE = """
import sys, torch, transformers
config = transformers.LlamaConfig(**{sizes}, vocab_size=50257, tie_word_embeddings=True)
transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(sys.argv[1])
transformers.AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(sys.argv[1])
"""
IMPORT = "import thinner.recipes.step, transformers.models.llama.modeling_llama"


def used_by(*arguments: object) -> tuple[int, float]:
    """The peak resident bytes and the CPU seconds of Python with these arguments."""
    child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=sys.stderr)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit("The command failed.")
    return 1024 * usage.ru_maxrss, usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the data sets")
    parser.add_argument("--size", choices=SIZES, default="1B")
    options, others = parser.parse_known_args()
    with TemporaryDirectory() as folder:
        used_by("-c", MAKE.format(sizes=SIZES[options.size]), model := Path(folder, "model"))
        weights = sum(file.stat().st_size for file in model.glob("*.safetensors"))
        text, out = options.data / "wikitext2" / "valid.txt", Path(folder, "small")
        command = ["compress", f"hf:{model}", "--data", text, "--runtime", "llama.cpp", "--out", out]
        peak, taken = used_by("-m", "thinner", *command, "--max-bytes", weights // 3, *others)
    above = peak - used_by("-c", IMPORT)[0]
    print(f"{weights / 1e9:.2f} GB of weights: {above / weights:.2f} times that at the peak, {taken:.0f} s")


if __name__ == "__main__":
    main()
