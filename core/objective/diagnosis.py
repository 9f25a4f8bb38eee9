"""What one step's terms do to the model, as a report."""

import html
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import pandas as pd
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ...losses.base import Batch
from ...losses.term import IGNORE_INDEX
from .terms import is_trained, weighted_sum

_NONE = "no gradient"
_NUMBER = "{:.4g}".format


@dataclass(repr=False)
class Diagnosis:
    """The result of `trainer.diagnose()`.

    Attributes:
        terms: For each term, its `value`, its `weight`, and the `gradient_norm` of their product.
        cosines: Between each two terms' gradients. Below 0, they pull against each other.
        modules: For each trainable module, the terms that give it a gradient. Like parts share their parent's entry.
        fast_paths: The names of those that are on.
        row: For a language model, one row with its supervised tokens between ⟦ and ⟧.
        shares: For a language model, those of the positions that are `padding` and of the rows that are `truncated`.
        group: For GRPO, one prompt's completions with their rewards and advantages.
        caveat: How a real step may differ from the one that was run.
    """

    terms: pd.DataFrame
    cosines: pd.DataFrame
    modules: dict[str, tuple[str, ...]]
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
            "Gradient by module": "\n".join(
                f"{name}: {', '.join(terms) or _NONE}" for name, terms in self.modules.items()
            ),
            "A row, with its supervised tokens marked": self.row,
            "Shares": ", ".join(f"{name} {share:.0%}" for name, share in self.shares.items()) or None,
            "A group": self.group,
            "Fast paths": ", ".join(self.fast_paths) or "none",
        }
        return {title: each for title, each in sections.items() if each is not None}


class TermGradients:
    """Adds up each term's value and gradient over a step, without touching any `.grad`."""

    def __init__(self, model: nn.Module, loss: nn.Module) -> None:
        named = [*model.named_parameters(), *loss.named_parameters("loss")]
        # A parameter that the loss shares with the model goes by the model's name.
        self._names = {each: name for name, each in reversed(named) if each.requires_grad}
        self._parameters = list(dict.fromkeys(each for _, each in named if each.requires_grad))
        self._values: dict[str, Tensor] = {}
        self._weights: dict[str, float] = {}
        self._gradients: dict[str, list[Tensor]] = {}
        self._accounted: list[Tensor] = []

    def add_turn(
        self, shares: Mapping[str, Tensor], weights: Mapping[str, float | Tensor], values: Mapping[str, Tensor]
    ) -> None:
        """Add a micro-batch's terms. `values` are theirs in the step so far, as they are logged."""
        self._accounted.append(weighted_sum(shares, weights))
        self._add(shares, weights)
        self._values |= {name: values[name].float() for name in shares}

    def end_batch(self, loss: Tensor, name: str, name_of_rest: str) -> None:
        """Add what `compute_loss` returned beyond its terms, under `name` if there were none."""
        accounted, self._accounted = self._accounted, []
        if not accounted or not torch.allclose(loss, sum(accounted, loss.new_zeros(()))):
            name, rest = name_of_rest if accounted else name, loss - sum(accounted)
            self._add({name: rest}, {name: 1.0})
            self._values[name] = self._values.get(name, 0) + rest.detach().float()

    def _add(self, shares: Mapping[str, Tensor], weights: Mapping[str, float | Tensor]) -> None:
        for name, share in shares.items():
            self._weights[name] = float(torch.as_tensor(weights[name]).detach())
            if name not in self._gradients:
                self._gradients[name] = [torch.zeros_like(each, dtype=torch.float32) for each in self._parameters]
            if is_trained(weights[name]) and (weighted := weights[name] * share).requires_grad:
                found = torch.autograd.grad(weighted, self._parameters, retain_graph=True, allow_unused=True)
                for total, gradient in zip(self._gradients[name], found, strict=True):
                    total += 0 if gradient is None else gradient

    def diagnosis(self, accelerator: Accelerator) -> Diagnosis:
        """Every process must call this."""
        names = list(self._values)
        values, gradients = accelerator.reduce((self._values, self._gradients), "mean")
        products = torch.zeros(len(names), len(names), dtype=torch.float64)
        reached = {}
        for place, parameter in enumerate(self._parameters):
            rows = torch.stack([gradients[name][place].flatten() for name in names])
            products += (rows @ rows.T).cpu()
            reached[self._names[parameter]] = tuple(name for name, row in zip(names, rows, strict=True) if row.any())
        norms = products.diagonal().sqrt()
        columns = {"value": [float(values[name]) for name in names], "weight": [self._weights[name] for name in names]}
        terms = pd.DataFrame(columns | {"gradient_norm": norms.tolist()}, names)
        return Diagnosis(terms, pd.DataFrame((products / norms.outer(norms)).numpy(), names, names), _merged(reached))


def _merged(reached: Mapping[str, tuple[str, ...]], depth: int = 1) -> dict[str, tuple[str, ...]]:
    """The outermost modules whose parameters are all reached by the same terms."""
    by_module: dict[str, dict[str, tuple[str, ...]]] = {}
    for name, terms in reached.items():
        by_module.setdefault(".".join(name.split(".")[:depth]), {})[name] = terms
    merged: dict[str, tuple[str, ...]] = {}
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
