"""Generation through a `generate` method whose arguments and output we don't control."""

import inspect
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from ...collators.columns import SIZES
from ...errors import ModelError
from ...models.boundary.probes import probing, remembered
from ...models.boundary.rounding import is_close
from ..devices import on_host
from ..model.forward import forward_arguments, read_logits
from ..prompting.media import named_conditions
from ..prompting.prompt import DECODER_IDS, Prompt
from ..upstream.engine import has_sharded_parameters
from ..upstream.tensors import tree_flatten
from .forward import Announce, accepts
from .loop import Completions, sampling_temperature

_MAIN_INPUTS = ("inputs_embeds", "input_ids")


def token_lists(output: Any, rows: int, source: str) -> list[list[int]]:
    """The token ids that `source` returned, as a tensor, lists or `.sequences`, one list for each of `rows`."""
    sequences: Any = output.get("sequences") if isinstance(output, Mapping) else getattr(output, "sequences", output)
    try:
        lists = [row.tolist() if hasattr(row, "tolist") else [_index(token) for token in row] for row in sequences]
        valid = all(isinstance(row, list) and all(type(token) is int for token in row) for row in lists)
    except TypeError:
        valid = False
    if not valid or len(lists) != rows:
        found = f"{len(lists)} rows" if valid else f"a {type(output).__name__} that doesn't hold rows of token ids"
        raise ModelError(f"{source} returned {found} for {rows} prompts. Return one list of token ids for each.")
    return lists


def _index(token: Any) -> Any:
    return token.item() if hasattr(token, "item") else token


def through_first_eos(ids: list[int], config: GenerationConfig) -> list[int]:
    """`ids` without what follows the end of the completion."""
    eos = config.eos_token_id
    ends = set(eos if isinstance(eos, Sequence) else [eos])
    ids = ids[: next((place + 1 for place, token in enumerate(ids) if token in ends), len(ids))]
    # A row that a stop string ended is padded without an EOS.
    while config.stop_strings and len(ids) > 1 and ids[-1] == config.pad_token_id and ids[-1] not in ends:
        ids = ids[:-1]
    return ids[: config.max_new_tokens]


def call_generate(
    model: Any,
    whole: Prompt,
    batches: Sequence[Sequence[int]],
    announce: Announce,
    config: GenerationConfig,
    returns_prompt: bool | None,
    generate_kwargs: dict[str, Any],
) -> Completions:
    """Call `model.generate` on each batch of rows, and cut the prompts off if every row starts with its own."""
    sequences: list[list[int]] = [[]] * len(whole)
    prompts = list(sequences)
    log_probs: list[list[float] | None] = [None] * len(whole)
    for rows in batches:
        recorder, prompt = _Recorder(sampling_temperature(config)), whole.take(rows).padded("left")
        announce(prompt.conditions, rows)
        output = _call(model, prompt, config, recorder, generate_kwargs)
        returned = token_lists(output, len(rows), f"{type(model).__name__}.generate")
        given = prompt.values.tolist() if prompt.key != "inputs_embeds" else [[-1] * prompt.real.shape[1]] * len(rows)
        for row, drawn, start, values in zip(rows, returned, given, recorder.finish(returned), strict=True):
            sequences[row], prompts[row], log_probs[row] = drawn, start, values

    pairs = list(zip(sequences, prompts, strict=True))
    if returns_prompt is None:
        returns_prompt = all(row[: len(prompt)] == prompt and len(row) > len(prompt) for row, prompt in pairs)
    ids = [through_first_eos(row[len(prompt) :] if returns_prompt else row, config) for row, prompt in pairs]
    known = [values[: len(row)] for values, row in zip(log_probs, ids, strict=True) if values is not None]
    return Completions(ids, known if list(map(len, known)) == list(map(len, ids)) else None)


def _call(model: Any, prompt: Prompt, config: GenerationConfig, recorder: "_Recorder", extra: dict[str, Any]) -> Any:
    """Give `generate` the config, and those of its settings that it takes by name."""
    generate, inputs = model.generate, _arguments(model, prompt)
    key = next((name for name in _MAIN_INPUTS if name in inputs), next(iter(inputs)))
    if config.decoder_start_token_id is None and prompt.key == DECODER_IDS:
        config.decoder_start_token_id = int(prompt.values[0, 0])
    named = inspect.signature(generate).parameters
    kwargs = {name: value for name, value in config.to_dict().items() if name in named and value is not None}
    if isinstance(eos := kwargs.get("eos_token_id"), list) and len(eos) == 1:
        kwargs["eos_token_id"] = eos[0]
    offered = {**inputs, "generation_config": config, **extra}
    kwargs |= {name: value for name, value in offered.items() if accepts(generate, name)}
    if sampling_temperature(config) != 1 and not kwargs.keys() & {"generation_config", "temperature"}:
        raise ModelError(
            f"{type(model).__name__}.generate takes neither generation_config nor temperature, so it can't sample at "
            f"temperature {config.temperature}. Add one of them, or remove the method to sample from forward."
        )

    # A hand-written method may call its first argument `idx` or `x`.
    first = next(iter(named.values()), None)
    args = []
    if key not in named and first and first.kind is first.POSITIONAL_OR_KEYWORD and first.default is first.empty:
        args = [inputs[key]]
        kwargs.pop(key, None)
    if dropped := sorted(inputs.keys() - {key, "attention_mask", *kwargs}):
        raise ModelError(
            f"{type(model).__name__}.forward reads {dropped[0]!r}, but its generate doesn't take that, and would "
            "answer without it. Add the argument, or remove the method to generate from forward."
        )
    if (config.num_beams or 1) == 1 and accepts(generate, "logits_processor") and "logits_processor" not in kwargs:
        # The method may pass processors of its own, or hand its keywords to something that takes none. If the error
        # has another cause, the call below raises it again.
        with suppress(TypeError):
            return generate(*args, **kwargs, logits_processor=LogitsProcessorList([recorder]))
    return generate(*args, **kwargs)


def _arguments(model: Any, prompt: Prompt) -> dict[str, Any]:
    """What the forward reads of the prompt. An encoder-decoder's `generate` writes the decoder's opening itself."""
    inputs, read = prompt.inputs(), {*_MAIN_INPUTS, "attention_mask", *named_conditions(model)}
    # A column that the forward only swallows with its `**kwargs` would be refused by upstream's `generate`.
    unnamed = inputs.keys() - {*read, SIZES, DECODER_IDS}
    if unnamed and not has_sharded_parameters(model):
        read |= remembered(model, ("columns read", *sorted(unnamed)), partial(_columns_read, model, prompt, unnamed))
    # Positions that merely count the tokens are those that any `generate` assumes.
    positions = prompt.tokens.get("position_ids")
    if positions is not None and positions.ndim == 2:
        read -= {"position_ids"} if (on_host(positions) == prompt.real.cumsum(1) - 1)[prompt.real].all() else set()
    return {name: value for name, value in inputs.items() if name in read}


def _columns_read(model: Any, prompt: Prompt, names: Set[str]) -> set[str]:
    """Those of `names` that the forward uses. Its outputs wouldn't show one whose effect starts at zero."""
    read: set[str] = set()
    for row in range(len(prompt)):
        inputs = prompt.take([row]).padded("right").inputs()
        read |= _read_of(model, inputs, (names & inputs.keys()) - read, prompt.values.device)
    return read


def _read_of(model: Any, inputs: Mapping[str, Any], names: Set[str], device: torch.device) -> set[str]:
    def logits(without: str | None = None) -> Tensor:
        with probing(model, device):
            return read_logits(model(**forward_arguments(model, {n: v for n, v in inputs.items() if n != without})))

    def is_needed(name: str) -> bool:
        try:
            return not is_close(logits(without=name), whole, 0.0)
        except (KeyError, TypeError, AttributeError):
            return True

    with _Uses({id(inputs[name]): name for name in names if isinstance(inputs[name], Tensor)}) as uses:
        whole = logits()
    # Nothing tells of a look at a list or a string, so those are left out in turn.
    return {*uses.names, *(name for name in names if not isinstance(inputs[name], Tensor) and is_needed(name))}


class _Uses(TorchFunctionMode):
    """Notes which of some tensors, known by their ids, any operation is given."""

    def __init__(self, watched: Mapping[int, str]) -> None:
        super().__init__()
        self._watched, self.names = watched, set[str]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.update(
            self._watched[id(each)] for each in tree_flatten((args, kwargs))[0] if id(each) in self._watched
        )
        return func(*args, **kwargs or {})


class _Recorder(LogitsProcessor):
    """Notes the log-probability of each drawn token, if the method passes it on to upstream's `generate`."""

    def __init__(self, temperature: float) -> None:
        self.temperature = temperature
        self.last: Tensor | None = None
        self.steps: list[Tensor] = []

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if self.last is not None and len(self.last) == len(input_ids):
            self.steps.append(self.last.gather(1, input_ids[:, -1:]))
        self.last = (scores / self.temperature).log_softmax(dim=1)
        return scores

    def finish(self, sequences: list[list[int]]) -> list[list[float] | None]:
        last = self.last
        if last is None or len(last) != len(sequences) or len({len(row) for row in sequences}) > 1:
            return [None] * len(sequences)
        final = [[last[row, ids[-1]].item()] for row, ids in enumerate(sequences)]
        earlier = zip(*(step[:, 0].tolist() for step in self.steps), strict=True) if self.steps else [()] * len(final)
        return [[*before, *end] for before, end in zip(earlier, final, strict=True)]
