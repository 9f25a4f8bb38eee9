"""What one step's terms do to the model, as a report."""

import html
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import compress, groupby
from typing import Any, TypeVar

import pandas as pd
import torch
from accelerate import Accelerator
from accelerate.utils import convert_to_fp32
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin
from transformers.trainer_utils import align_special_tokens

from ...losses.base import Batch
from ...losses.term import IGNORE_INDEX
from ...models.boundary.interception import Interception
from ...models.boundary.probes import without_checkpointing
from ..upstream.layers import checkpoints_reentrantly
from .terms import is_trained, weighted_sum

Kind = TypeVar("Kind")

_ROUNDING = 1e-5
_NUMBER = "{:.4g}".format


@dataclass(repr=False)
class Diagnosis:
    """The result of `trainer.diagnose()`.

    Attributes:
        terms: For each term, its `value`, its `weight`, and the `gradient_norm` of their product.
        cosines: Between each two terms' gradients. Below 0, they pull against each other.
        modules: For each trainable module, the terms that give it a gradient. Like parts share their parent's entry.
        zero_gradient: Those of `modules` that terms reach, but with a gradient of exactly 0, as a new LoRA's A has.
        fast_paths: The names of those that are on.
        row: For a language model, one row with its supervised tokens between ⟦ and ⟧.
        shares: For a language model, those of the positions that are `padding` and of the rows that are `truncated`.
        group: For GRPO, one prompt's completions with their rewards and advantages.
        caveat: How a real step may differ from the one that was run.
    """

    terms: pd.DataFrame
    cosines: pd.DataFrame
    modules: dict[str, tuple[str, ...]]
    zero_gradient: list[str] = field(default_factory=list)
    fast_paths: list[str] = field(default_factory=list)
    row: str | None = None
    shares: dict[str, float] = field(default_factory=dict)
    group: pd.DataFrame | None = None
    caveat: str | None = None

    def __repr__(self) -> str:
        def shown(part: Any) -> Any:
            return part if isinstance(part, str) else part.to_string(float_format=_NUMBER, max_colwidth=60)

        return "\n\n".join(f"{title}\n{shown(part)}" for title, part in self._sections().items())

    def _repr_html_(self) -> str:
        def shown(part: Any) -> Any:
            return f"<pre>{html.escape(part)}</pre>" if isinstance(part, str) else part.to_html(float_format=_NUMBER)

        return "".join(f"<h4>{title}</h4>{shown(part)}" for title, part in self._sections().items())

    def _sections(self) -> dict[str, Any]:
        sections = {
            "Caveat": self.caveat,
            "Terms": self.terms,
            "Cosines between their gradients": self.cosines if len(self.terms) > 1 else None,
            "Gradient by module": "\n".join(map(self._module_line, self.modules)),
            "A row, with its supervised tokens marked": self.row,
            "Shares": ", ".join(f"{name} {share:.0%}" for name, share in self.shares.items()) or None,
            "A group": self.group,
            "Fast paths": ", ".join(self.fast_paths) or "none",
        }
        return {title: each for title, each in sections.items() if each is not None}

    def _module_line(self, name: str) -> str:
        remark = ", but it is 0 in this step" if name in self.zero_gradient else ""
        return f"{name}: {', '.join(self.modules[name]) or 'no gradient'}{remark}"


@contextmanager
def as_in_training(model: nn.Module, processing_class: Any, accelerator: Accelerator) -> Iterator[None]:
    """In this block, a model that `Trainer` hasn't prepared computes what it would in a run. Its config may change."""

    def with_autocast(_: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with accelerator.autocast():
            return convert_to_fp32(forward(*args, **kwargs))

    has_config = isinstance(getattr(model, "config", None), PreTrainedConfig)
    if has_config and isinstance(processing_class, PreTrainedTokenizerBase | ProcessorMixin):
        align_special_tokens(model, processing_class)
    with ExitStack() as stack:
        # Reentrant checkpointing allows no gradient of a single term, so it is turned off.
        with torch.set_grad_enabled(not checkpoints_reentrantly(model)):
            stack.enter_context(without_checkpointing(model))
        if accelerator.mixed_precision != "no":
            # The model runs in mixed precision, and the loss doesn't.
            stack.enter_context(Interception(model, with_autocast))
        with torch.enable_grad():
            yield


class TermGradients:
    """Adds up each term's value and gradient over a step, without touching any `.grad`.

    Args:
        has_override: Whether the user's code may add to the terms. What it adds can have a gradient and the value 0.
    """

    def __init__(self, model: nn.Module, loss: nn.Module, has_override: bool) -> None:
        # A parameter that the loss shares with the model goes by the model's name.
        self._names: dict[Tensor, str] = {}
        for name, each in (*model.named_parameters(), *loss.named_parameters("loss")):
            if each.requires_grad:
                self._names.setdefault(each, name)
        self._has_override = has_override
        self._values: dict[str, Tensor] = {}
        self._weights: dict[str, float] = {}
        self._gradients: dict[str, dict[Tensor, Tensor]] = {}
        self._accounted: list[Tensor] = []
        self._rests: set[str] = set()

    def add_turn(
        self, shares: Mapping[str, Tensor], weights: Mapping[str, float | Tensor], values: Mapping[str, Tensor]
    ) -> None:
        """Add a micro-batch's terms. `values` are theirs in the step so far, as they are logged."""
        self._accounted.append(weighted_sum(shares, weights))
        for name, share in shares.items():
            self._add(name, share, weights[name])
            self._values[name] = values[name].float()

    def end_batch(self, loss: Tensor, name: str, name_of_rest: str) -> None:
        """Add what `compute_loss` returned beyond its terms, under `name` if there were none."""
        accounted, self._accounted = self._accounted, []
        if accounted:
            if not self._has_override and torch.allclose(loss, sum(accounted, loss.new_zeros(())), equal_nan=True):
                return
            self._rests.add(name := name_of_rest)
        self._add(name, rest := loss - sum(accounted), 1.0)
        self._values[name] = self._values.get(name, 0) + rest.detach().float()

    def _add(self, name: str, share: Tensor, weight: float | Tensor) -> None:
        self._weights[name] = float(torch.as_tensor(weight).detach())
        totals = self._gradients.setdefault(name, {})
        if is_trained(weight) and (weighted := weight * share).requires_grad:
            found = torch.autograd.grad(weighted, list(self._names), retain_graph=True, allow_unused=True)
            for parameter, gradient in zip(self._names, found, strict=True):
                if gradient is not None:
                    totals[parameter] = totals.get(parameter, 0) + _flat(gradient)

    def diagnosis(self, accelerator: Accelerator) -> Diagnosis:
        """Every process must call this."""
        names = list(self._values)
        products = torch.zeros(len(names), len(names), dtype=torch.float64)
        reached, moved = {}, {}
        for parameter, place in self._names.items():
            found = [self._gradients[name].pop(parameter, None) for name in names]
            rows = torch.stack([_flat(torch.zeros_like(parameter)) if each is None else each for each in found])
            is_found = rows.new_tensor([each is not None for each in found])
            rows, is_found = accelerator.reduce((rows, is_found), "mean")
            products += (rows @ rows.T).cpu()
            reached[place], moved[place] = is_found.tolist(), rows.any(1).tolist()
        norms, values = products.diagonal().sqrt(), accelerator.reduce(self._values, "mean")
        columns = {"value": [float(values[name]) for name in names], "weight": [self._weights[name] for name in names]}
        terms = pd.DataFrame(columns | {"gradient_norm": norms.tolist()}, names)
        cosines = pd.DataFrame((products / norms.outer(norms)).numpy(), names, names)
        kept = [name for name in names if name not in self._rests or not _is_rounding(terms, name)]

        def terms_at(flags: list[Any]) -> tuple[str, ...]:
            return tuple(name for name in compress(names, flags) if name in kept)

        moving = {place: terms_at(flags) for place, flags in moved.items()}
        modules = _merged({place: (own or terms_at(reached[place]), bool(own)) for place, own in moving.items()})
        return Diagnosis(
            terms.loc[kept],
            cosines.loc[kept, kept],
            {name: own for name, (own, _) in modules.items()},
            [name for name, (own, moves) in modules.items() if own and not moves],
        )


def _flat(gradient: Tensor) -> Tensor:
    dense = gradient.to_dense().resolve_conj()
    return (torch.view_as_real(dense) if dense.is_complex() else dense).flatten().float()


def _is_rounding(terms: pd.DataFrame, rest: str) -> bool:
    """Whether `rest` is only what rounding, or a NaN among the other terms, leaves of the loss without them."""
    sizes = pd.DataFrame({"value": (terms["value"] * terms["weight"]).abs(), "norm": terms["gradient_norm"]})
    scales = sizes.drop(rest).sum(skipna=False)
    scales["value"] += 0.1  # GRPO's loss is near 0, however large its parts are.
    return bool(((sizes.loc[rest] <= _ROUNDING * scales) | scales.isna()).all())


def _merged(by_parameter: Mapping[str, Kind], depth: int = 1) -> dict[str, Kind]:
    """The outermost modules whose parameters all have the same entry."""
    by_module: dict[str, dict[str, Kind]] = {}
    for name, kind in by_parameter.items():
        by_module.setdefault(".".join(name.split(".")[:depth]), {})[name] = kind
    merged: dict[str, Kind] = {}
    for module, own in by_module.items():
        kinds = set(own.values())
        merged |= {module: kinds.pop()} if len(kinds) == 1 else _merged(own, depth + 1)
    return merged


def marked_row(batch: Batch, prompt: str | None, tokenizer: Any) -> str:
    """The first row. `prompt` is its text, where the labels don't lie under the input."""
    labels = batch["labels"][0].tolist()
    tokens = (
        [label for label in labels if label != IGNORE_INDEX] if prompt is not None else batch["input_ids"][0].tolist()
    )
    marks = [True] * len(tokens) if prompt is not None else [label != IGNORE_INDEX for label in labels]
    real = batch["attention_mask"][0].tolist() if prompt is None and "attention_mask" in batch else [1] * len(tokens)
    text = prompt or ""
    for is_supervised, run in groupby(
        (each for each in zip(tokens, marks, real, strict=True) if each[2]), lambda each: each[1]
    ):
        ids = [each[0] for each in run]
        part = str(ids) if tokenizer is None else tokenizer.decode(ids)
        text += f"⟦{part}⟧" if is_supervised else part
    return text


def padding_share(batches: list[Batch]) -> float:
    masks = [batch[name] for batch in batches for name in ("attention_mask", "prompt_mask") if name in batch]
    masks = [each for each in masks if each.ndim == 2]
    return 1 - sum(int(each.count_nonzero()) for each in masks) / sum(map(Tensor.numel, masks)) if masks else 0.0
