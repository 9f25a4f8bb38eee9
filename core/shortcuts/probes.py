"""What a backbone allows, found by running it on a few tokens.

A probe can show only that library code doesn't obey a mask or a cache. It can't vouch for the user's own code, where
an addition that starts at zero would pass.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..modes import evaluating
from ..randomness import seeded
from ..upstream.models import attention_implementation, replaced_forward
from ..upstream.stand_ins import temporarily
from .call import Call
from .decoding import Cohort, decode
from .layouts import run_as_given, run_packed, run_trimmed
from .packing import pack_rows
from .parts import uses_flash_attention
from .states import Piece, with_zero_padding
from .varlen import attention_dtype, passes_cache

# The last two rows share a prompt of two tokens.
_IDS = torch.tensor([[3, 4, 5, 6, 7, 4], [7, 5, 3, 4, 6, 3], [7, 5, 6, 3, 5, 7]])
_LENGTHS = torch.tensor([6, 4, 5])
_REAL = torch.arange(6) < _LENGTHS[:, None]
# Saving sets these on the main process alone. Under sharding, a process that probed alone would hang the others.
_SET_BY_SAVING = ("architectures", "dtype", "transformers_version", "auto_map")
_FOUND: WeakKeyDictionary[nn.Module, tuple[Any, dict[Any, bool]]] = WeakKeyDictionary()


class Probes:
    """Each answer is remembered until the backbone's layers or its config change."""

    def __init__(self, call: Call) -> None:
        self._given, backbone = call, call.backbone
        layers = [(id(module), type(module), replaced_forward(module) is None) for module in backbone.modules()]
        settings = {name: value for name, value in vars(backbone.config).items() if name not in _SET_BY_SAVING}
        structure = layers, attention_implementation(backbone.config), repr(settings)
        if backbone not in _FOUND or _FOUND[backbone][0] != structure:
            _FOUND[backbone] = structure, {}
        self._found = _FOUND[backbone][1]

    def depends_on_batch(self) -> bool:
        """Whether a row's outputs are seen to change when it is padded and beside others."""

        def outputs(call: Call, row: int) -> Tensor:
            tensors = [each for each in call.run().values() if isinstance(each, Tensor) and each.ndim == 3]
            return torch.cat([each[row, : _LENGTHS[1]].flatten() for each in tensors])

        def compare() -> bool:
            alone = self._call.at(torch.tensor([[1]]), torch.arange(int(_LENGTHS[1])), _REAL[1:2, : _LENGTHS[1]])
            return not _is_close(outputs(self._call, 1), outputs(alone, 0))

        return self._remembered("depends on the batch", compare)

    def ignores_padding(self) -> bool:
        """Whether a row gives the same alone as beside others and before padding."""
        return self._agrees("padding", lambda: [run_as_given(self._call, _REAL)])

    def is_causal(self) -> bool:
        """Whether a token's output is the same without the tokens that follow it."""
        start = _REAL & (torch.arange(6) < 3)
        return self._agrees("causal", lambda: [run_trimmed(self._call, start, range(3))], start)

    def packs(self, varlen: bool = False) -> bool:
        """Whether packed rows and a shared prompt give the same, if `varlen` through a variable-length kernel."""
        if uses_flash_attention(self._given.backbone) and not self._passes_cache([]):
            return False
        # Which kernel runs depends on the device and the precision.
        weight = next(self._given.backbone.parameters())
        name = "packs", varlen and (self._given.prompt.device, weight.dtype, attention_dtype(weight))
        on_varlen = (lambda _: None) if varlen else None
        return self._agrees(name, lambda: [run_packed(self._call, pack_rows(_REAL, [([1, 2], 2)]), on_varlen)])

    def shares(self) -> bool:
        """Whether a backbone that `packs` can share a prompt now. Checkpointed, GPT-2 withholds the cache for that."""
        backbone = self._given.backbone
        if not uses_flash_attention(backbone):
            return True
        return self._passes_cache(
            [m for m in backbone.modules() if m.training and vars(m).get("gradient_checkpointing")]
        )

    def _passes_cache(self, training: list[nn.Module]) -> bool:
        def probe() -> bool:
            with ExitStack() as modes, seeded(0, self._given.prompt.device):
                for module in training:
                    modes.enter_context(temporarily(module, training=True))
                return passes_cache(self._call)

        return self._remembered(("passes its cache", len(training)), probe)

    def caches(self, left_padding: bool) -> bool:
        """Whether two cached steps, before which the rows change places, give what the whole rows give."""

        def run() -> list[Piece]:
            cohorts: list[Cohort] = []
            for missing, order, parents in ((2, [2, 0, 1], None), (1, [0, 1, 2], [1, 2, 0]), (0, [0, 1, 2], [0, 1, 2])):
                call, lengths = self._call.at(torch.tensor(order)[:, None], torch.arange(6), None), _LENGTHS[order]
                kinds, hint = lengths * (not left_padding), parents and torch.tensor(parents)
                cohorts, _ = decode(call, lengths - missing, kinds, cohorts, hint, left_padding)  # type: ignore[arg-type]
            return [cohort.piece(self._call) for cohort in cohorts]

        return self._agrees(("caches", left_padding), run)

    @cached_property
    def _call(self) -> Call:
        """The probe's rows, with the same kinds of arguments as the real call."""
        given, device = self._given, self._given.prompt.device
        tokens = {"input_ids": _IDS.to(device)}
        if "inputs_embeds" in given.tokens:
            table = torch.randn(8, given.prompt.shape[-1], generator=torch.Generator().manual_seed(0))
            tokens = {"inputs_embeds": table[_IDS].to(given.prompt)}
        if (per_layer := given.tokens.get("per_layer_inputs")) is not None:
            tokens["per_layer_inputs"] = per_layer[:1, :1].detach().expand(*_IDS.shape, *per_layer.shape[2:])
        rows = {name: each[:1].detach().expand(3, *each.shape[1:]) for name, each in given.rows.items()}
        flags = {"return_dict": True} | ({"use_cache": False} if given.cache_name else {})
        return replace(given, tokens=tokens, rows=rows, flags=flags, mask=_REAL.long().to(device))

    @cached_property
    def _alone(self) -> Tensor:
        return self._hidden([run_trimmed(self._call, _REAL, [row]) for row in range(3)])

    def _hidden(self, pieces: Sequence[Piece]) -> Tensor:
        hidden: Tensor = with_zero_padding(self._call, pieces)[0]
        return hidden

    def _agrees(self, name: Any, run: Callable[[], Sequence[Piece]], where: Tensor = _REAL) -> bool:
        return self._remembered(name, lambda: _is_close(self._hidden(run())[where], self._alone[where]))

    def _remembered(self, name: Any, probe: Callable[[], bool]) -> bool:
        key = name, "inputs_embeds" in self._given.tokens, tuple(self._given.rows)
        if key not in self._found:
            try:
                with torch.no_grad(), evaluating(self._given.backbone):
                    self._found[key] = probe()
            except Exception:  # a model may refuse a layout with an error of any type
                self._found[key] = False
            finally:
                # Weights that autocast has cached without a graph would get no gradient in the pass that follows.
                torch.clear_autocast_cache()
        return self._found[key]


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    kind = expected.device.type
    coarse = torch.is_autocast_enabled(kind) or expected.itemsize < 4
    coarse = coarse or (kind != "cpu" and torch.get_float32_matmul_precision() != "highest")
    return bool((actual - expected).float().norm() < (3e-2 if coarse else 1e-4) * expected.float().norm())
