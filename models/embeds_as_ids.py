"""Make text that is given as `inputs_embeds` mean what it means as `input_ids`.

Some models do more with a token than look it up, and skip that or fail when they are given embeddings: Gemma 4 has a
second table for its layers, Falcon-H1 scales the first, and DeepSeek-V4 picks experts by token. Such a model is called
with the ids that the embeddings came from, and its table's output is replaced by the embeddings themselves.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..errors import ModelError, SettingError
from .boundary.interception import Interception
from .boundary.probes import precisely, remembered
from .boundary.rounding import is_close, tolerance

MEDIA_INPUTS = ("pixel_values", "pixel_values_videos", "input_features")

_PROBE = [[3, 4, 5, 6, 7, 4]]
# A search compares this many leading dimensions, and then the nearest few tokens in full.
_KEY_WIDTH, _CANDIDATES = 32, 8


def keep_token_meaning(lm: Any, arguments: Mapping[str, Any] = {}) -> None:
    """Make `lm` get its embeddings as ids from now on, if it needs that. `arguments` are those that it will be given.

    The first call runs the model, so under an engine it must be made inside the forward, and by every process.
    """
    if torch.compiler.is_compiling():
        return
    remembered(lm, "keeps token meaning", lambda: _probe(lm))
    # No probe of text shows what a model does with an image's tokens. Qwen2-VL gets its positions from them.
    if media := _media_in(arguments):
        takers = [each for each in _holders(lm) if media & inspect.signature(each.forward).parameters.keys()]
        if takers and not _is_through_ids(inspect.unwrap(takers[-1].forward, stop=_is_through_ids)):
            Interception(takers[-1], _through_ids, lasts=True)


def _through_ids(model: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call the model's forward with `input_ids` in place of its `inputs_embeds`."""
    named = dict(zip(inspect.signature(forward).parameters, args, strict=False), **kwargs)
    embeds = named.pop("inputs_embeds", None)
    if embeds is None or named.get("input_ids") is not None or named.get("per_layer_inputs") is not None:
        return forward(*args, **kwargs)
    with _as_ids(model, embeds) as ids:
        return forward(**named | {"input_ids": ids})


def generate_from_embeds(lm: Any, inputs_embeds: Tensor, **kwargs: Any) -> Any:
    """The new tokens from `lm.generate`, also where that refuses embeddings or needs ids to place an image."""
    keep_token_meaning(lm, kwargs)
    model: Any = next((each for each in _holders(lm) if each.can_generate()), None)
    takes_embeds = model is None or "inputs_embeds" in inspect.signature(model.prepare_inputs_for_generation).parameters
    if "input_ids" in kwargs or (takes_embeds and not _media_in(kwargs)):
        return lm.generate(inputs_embeds=inputs_embeds, **kwargs)
    with _as_ids(model, inputs_embeds) as ids:
        output = lm.generate(input_ids=ids, **kwargs | {"use_cache": True})
    if isinstance(output, Tensor):
        return output[:, ids.shape[1] :]
    output.sequences = output.sequences[:, ids.shape[1] :]
    return output


@torch.no_grad()
def token_ids_of(embeds: Tensor, model: Any, otherwise: int) -> Tensor:
    """The token that the model's table turns into each of `embeds`, or `otherwise` where there is none."""
    table = model.get_input_embeddings()
    if table.training and hasattr(table, "neftune_noise_alpha"):
        raise SettingError(
            "This language model needs to know which token each embedding is, which NEFTune's noise hides. Leave "
            "neftune_noise_alpha unset."
        )
    rows, keys = embeds.flatten(0, -2).float(), F.normalize(_keys(table, embeds.device).float())
    # Tokens repeat, and each is searched for once.
    starts, kinds = rows[:, :_KEY_WIDTH].unique(dim=0, return_inverse=True)
    examples = rows[kinds.new_zeros(len(starts)).scatter(0, kinds, torch.arange(len(rows), device=rows.device))]
    with torch.autocast(embeds.device.type, enabled=False):
        scores = (chunk @ keys.T for chunk in starts.to(keys.device).split(128))
        nearest = torch.cat([each.topk(min(_CANDIDATES, len(keys))).indices for each in scores])
    # A placeholder's embedding is never trained, so it may be that of many unused tokens. It comes first in a tie.
    placeholders = [token for token in placeholder_ids(model) if 0 <= token < len(keys)]
    nearest = torch.cat([nearest.new_tensor(placeholders).expand(len(starts), -1), nearest], dim=1)
    candidates = table(nearest).to(rows)
    best = range(len(starts)), (candidates - examples[:, None]).norm(dim=-1).argmin(dim=1)
    # An adapter on the table may round differently in a call of another shape.
    within = tolerance(embeds.device, embeds.dtype)
    is_token = (candidates[best][kinds] - rows).norm(dim=-1) < within * rows.norm(dim=-1)
    return torch.where(is_token, nearest.to(rows.device)[best][kinds], otherwise).view(embeds.shape[:-1])


def placeholder_ids(model: nn.Module) -> list[int]:
    """The tokens whose embeddings the model replaces with an image's or a sound's features."""
    configs = [each.config for each in _holders(model)]
    ids = [getattr(config, f"{kind}_token_id", None) for config in configs for kind in ("image", "video", "audio")]
    return [token for token in dict.fromkeys(ids) if isinstance(token, int)]


def _keys(table: Any, device: torch.device) -> Tensor:
    """The start of each token's embedding, up to its scale."""
    weight = table.weight
    is_whole = type(weight) is nn.Parameter and weight.numel()
    if is_whole and isinstance(table, nn.Embedding) and not any(table.children()):
        keys: Tensor = weight[:, :_KEY_WIDTH]
        return keys
    count = next(each.num_embeddings for each in table.modules() if isinstance(each, nn.Embedding))
    chunks = torch.arange(count, device=device).split(8192)
    return torch.cat([table(ids[None])[0, :, :_KEY_WIDTH].clone() for ids in chunks])


@contextmanager
def _as_ids(model: Any, embeds: Tensor) -> Iterator[Tensor]:
    """The ids of `embeds`. For the length of a block, the first lookup of rows that long gives `embeds`."""
    # Models that take images give the pad token to their features too.
    table, pad = model.get_input_embeddings(), getattr(model.config.get_text_config(), "pad_token_id", None)
    ids, unused = token_ids_of(embeds, model, pad or 0), [embeds]

    def substitute(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        if not unused or output.shape[1:] != embeds.shape[1:]:
            return output
        # A beam search repeats each row. It is a copy in any case, because some models go on to change it in place.
        return unused.pop().to(output).repeat_interleave(len(output) // len(embeds), dim=0)

    with table.register_forward_hook(substitute):
        yield ids
    if unused:
        raise ModelError("The language model never looked up its input_ids as they are, so the vectors were lost.")


def _media_in(arguments: Mapping[str, Any]) -> set[str]:
    return {name for name in MEDIA_INPUTS if arguments.get(name) is not None}


def _holders(lm: Any) -> list[PreTrainedModel]:
    """The transformers models in `lm` that hold its table, from the outermost in."""
    table = lm.get_input_embeddings()
    return [each for each in lm.modules() if isinstance(each, PreTrainedModel) and table in each.modules()]


def _has_stock_forward(model: nn.Module) -> bool:
    """FSDP gives a model a class of its own, so it is the class that defines the forward that counts."""
    return next(cls for cls in type(model).__mro__ if "forward" in vars(cls)).__module__.startswith("transformers")


def _is_through_ids(forward: Any) -> bool:
    return isinstance(forward, Interception) and forward.handler is _through_ids


def _probe(lm: Any) -> None:
    # A forward of the user's own isn't probed: what it makes of embeddings is what they meant.
    stock = [each for each in _holders(lm) if _has_stock_forward(each)]
    table = lm.get_input_embeddings()
    # The innermost comes first. The fast paths rearrange that model's tokens, but not embeddings held outside it.
    attempts = (_is_mended(stock[0], inner, table) for inner in reversed(stock))
    if stock and not _needs_no_ids(stock[0], table) and not any(attempts):
        raise ModelError(
            f"{type(stock[0]).__name__} can't be prompted with vectors: text gives other outputs as inputs_embeds "
            "than as input_ids, even with the embeddings put in place of its table's output. Use another model."
        )


def _is_mended(model: nn.Module, inner: nn.Module, table: nn.Module) -> bool:
    interception, is_mended = Interception(inner, _through_ids, lasts=True), False
    try:
        is_mended = _needs_no_ids(model, table)
    finally:
        if not is_mended:
            interception.remove()
    return is_mended


def _needs_no_ids(model: nn.Module, table: nn.Module) -> bool:
    """Whether `model` takes any vectors, and treats a token's embedding as that token."""
    ids = torch.tensor(_PROBE, device=next(table.parameters()).device)

    def run(**inputs: Tensor) -> tuple[Tensor, set[nn.Module]]:
        torch.default_generator.manual_seed(0)  # Reformer draws numbers even in eval mode.
        with _noting_tables(model) as tables:
            return model(**inputs, attention_mask=torch.ones_like(ids), use_cache=False, return_dict=True)[0], tables

    def run_on_embeds() -> tuple[Tensor, set[nn.Module]]:
        run(inputs_embeds=table(ids).roll(1, dims=-1))
        return run(inputs_embeds=table(ids).clone())

    expected = None
    try:
        (expected, expected_tables), _ = precisely(model, ids.device, lambda: run(input_ids=ids))
        (actual, tables), within = precisely(model, ids.device, run_on_embeds)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # A model may refuse a row with an error of any type.
        if expected is not None:
            return False
        raise ModelError(
            f"{type(model).__name__} failed on a row of six tokens ({error!r:.200}), so it isn't known whether text "
            "means the same to it as inputs_embeds. To say that it does, give it a forward of your own in a subclass."
        ) from error
    # A table that the outputs hardly show would never train.
    return bool(is_close(actual, expected, within)) and expected_tables <= tables | {*table.modules()}


@contextmanager
def _noting_tables(model: nn.Module) -> Iterator[set[nn.Module]]:
    """Yields the embedding tables that are read in the block."""
    tables: set[nn.Module] = set()
    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                hooks.enter_context(module.register_forward_pre_hook(lambda table, _: tables.add(table)))
        yield tables
