"""Reading the options of `compress` for a runtime that reads packed weights."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from thinner.backends.language import WeightsBackend
from thinner.compression.budget import Budget
from thinner.compression.language.decoder import Decoder
from thinner.compression.language.job import LanguageJob
from thinner.compression.language.planner import Space
from thinner.compression.language.texts import Texts
from thinner.core.errors import BudgetError, ThinnerError, brief, require, suggest
from thinner.core.verbs import training_device
from thinner.core.weights import check_weights, named_tensors
from thinner.graph.channels import protected_by
from thinner.nn.weight_formats import BlockFormat
from thinner.report.result import Result

log = logging.getLogger(__name__)

_BUDGETS = ("max_bytes", "speedup")
_OTHERS = ("runtime", "precision", "threads", "using", "ignore", "tokenizer", "eval_data", "samples", "seed")
_TAKEN = ("model", "data", *_BUDGETS, *_OTHERS, "checkpoint", "train_on")
_IMPLIED = {"metric": "perplexity", "workload": "generate"}
_USUAL_WAYS = ("channels", "blocks")


def compress_weights(
    model: nn.Module, data: Any, backend: WeightsBackend, stated: Mapping[str, Any]
) -> list[Result]:
    """Check the arguments that the caller `stated`, and do the job."""
    for name, value in stated.items():
        if name not in _TAKEN and not (isinstance(value, str) and _IMPLIED.get(name) == value):
            raise ThinnerError(
                f"runtime={backend.name!r} takes no {name}=. Its budget is max_bytes or speedup, and its "
                f"other options are {', '.join(_TAKEN[5:])}."
            )
    allowed = _allowed(stated.get("precision"), backend)
    given = {name: stated[name] for name in _BUDGETS if name in stated}
    if not given and allowed == list(backend.formats):
        raise BudgetError(
            "There is no budget. Pass max_bytes='500MB', speedup=2, or one type for all matrices, such as "
            f"precision={allowed[-1].name!r}."
        )
    budgets = Budget.all_of(**given) if given else [Budget("max_bytes", math.inf)]
    using = stated.get("using", [way for way in _USUAL_WAYS if way in backend.ways and given])
    backend.check_ways(ways := [using] if isinstance(using, str) else list(using))
    device = training_device(stated.get("train_on"))

    decoder = Decoder(model, device)
    check_weights(decoder.model)
    tokenizer = stated["tokenizer"] if "tokenizer" in stated else _own_tokenizer(decoder.model.name_or_path)
    backend.check_model(decoder.model, tokenizer)
    tensors = named_tensors(decoder.model, aliases=True)
    kept = {tensors[name] for name in protected_by(decoder.model, stated.get("ignore", ()))}
    space = Space(
        decoder, backend, allowed, ways, {n for n in decoder.shapes if tensors[f"{n}.weight"] in kept}
    )
    samples, seed = stated.get("samples"), stated.get("seed", 0)
    texts = Texts.read(decoder.model, data, stated.get("eval_data"), tokenizer, samples, seed)
    return LanguageJob(space, texts, tokenizer, stated.get("checkpoint")).run(budgets)


def _allowed(precision: Any, backend: WeightsBackend) -> list[BlockFormat]:
    """Read a type's name, in any letter case. "int4" stands for all its sizes of group."""
    if precision in (None, "auto"):
        return list(backend.formats)
    name = str(precision).lower()
    found = [each for each in backend.formats if name in (each.name.lower(), each.name.partition("-")[0])]
    if not found:
        names = [each.name for each in backend.formats]
        raise ThinnerError(
            f"runtime={backend.name!r} has no precision {precision!r}.{suggest(name.upper(), names)}"
        )
    return found


def _own_tokenizer(origin: str) -> Any:
    """Load the tokenizer from where the model came from, if it is there."""
    if not origin or (Path(origin).is_dir() and not Path(origin, "tokenizer_config.json").is_file()):
        return None
    try:
        return require("transformers", "text").AutoTokenizer.from_pretrained(origin, trust_remote_code=False)
    except (OSError, ValueError) as error:
        log.warning(f"The tokenizer of {origin} cannot be loaded ({brief(error)}).")
        return None
