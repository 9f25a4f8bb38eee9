"""Which shortcuts a stock model allows, found from its structure and confirmed on a few tokens."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.trainer_utils import unwrap_peft_model

from ..forward import forward_parameters
from ..modes import evaluating
from ..upstream.models import attention_implementation, uses_attention_interface
from .head import LinearHead
from .layouts import AsGiven, Layout, Packed
from .outputs import read_logits
from .packed_attention import PackedMask
from .packing import packs

# PyTorch's layers that treat each position alone. transformers' own are vouched for by the model's flags.
_POSITIONWISE = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.Dropout, nn.Identity)
_POSITIONWISE_FILES = ("torch.nn.modules.activation", "torch.nn.modules.container", "torch.distributed.fsdp")
_POSITIONWISE_ADAPTERS = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "VERA", "LN_TUNING", "TRAINABLE_TOKENS")
_PROBE_LOGITS = (0.0, 2.0**-20, 2.0**20, -40.0, -3.0, 0.5, 7.0, 90.0)


@dataclass(frozen=True)
class Shortcuts:
    """
    Attributes:
        no_head: Why the head can't be chunked. Without that there is no shortcut at all.
        no_packing: Why rows can't be packed. They are then grouped by length.
        scale: With `cap`, what the model does to its head's output. See `LinearHead`.
    """

    no_head: str | None = None
    no_packing: str | None = None
    scale: float = 1.0
    cap: float | None = None

    def run(
        self, model: nn.Module, layout: Layout, batch: Mapping[str, Any], mask: Tensor
    ) -> tuple[Tensor, LinearHead, Any]:
        """Call the model's own forward, with no position left for its head: hidden states, head and raw output."""
        base = unwrap_peft_model(model)
        linear = base.get_output_embeddings()
        seen: list[tuple[Tensor, torch.dtype]] = []

        def take_hidden(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
            device = args[0].device.type
            dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else linear.weight.dtype
            seen.append((args[0], dtype))
            return (args[0][:, :0],)

        def give_mask(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            assert isinstance(layout, Packed)
            return args, kwargs | {"attention_mask": PackedMask.of(layout.pack, batch["attention_mask"].device)}

        with ExitStack() as hooks:
            hooks.enter_context(linear.register_forward_pre_hook(take_hidden))
            # Not through the model's own argument, which a mixture of experts also reads as a padding mask.
            if isinstance(layout, Packed) and len(layout.pack.segments) > 1:
                hooks.enter_context(base.get_decoder().register_forward_pre_hook(give_mask, with_kwargs=True))
            raw = model(**layout.inputs(batch, mask) | {"use_cache": False, "return_dict": True})
        ((hidden, dtype),) = seen
        return hidden, LinearHead(linear.weight, _bias(base), dtype, self.scale, self.cap), raw


def structure_of(model: nn.Module) -> Any:
    """A value that changes whenever the model does in a way that `find_shortcuts` could see."""
    config = unwrap_peft_model(model).config
    layers = [(id(module), type(module)) for module in model.modules()]
    return layers, attention_implementation(config.get_text_config()), repr(vars(config)), _adapter_types(model)


def find_shortcuts(model: nn.Module) -> Shortcuts:
    base = unwrap_peft_model(model)
    head = base.get_output_embeddings() if hasattr(base, "get_output_embeddings") else None
    if type(head) is not nn.Linear:
        return Shortcuts(
            no_head=f"its head is a {type(head).__module__}.{type(head).__name__} instead of a torch.nn.Linear"
        )
    if base.main_input_name != "input_ids" or "CPT" in _adapter_types(model):
        return Shortcuts(no_head=f"{type(base).__name__} doesn't read plain token ids")
    with evaluating(model):
        try:
            shortcuts = _probe_head(model, base, head)
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            return Shortcuts(no_head=f"{type(base).__name__} can't run without its head ({error})")
        if shortcuts.no_head:
            return shortcuts
        no_packing = _structure_against_packing(model, base) or _probe_packing(model, shortcuts, head.weight.device)
    return Shortcuts(None, no_packing, shortcuts.scale, shortcuts.cap)


def _bias(base: Any) -> Tensor | None:
    """BART's family adds a buffer after the head."""
    own, final = base.get_output_embeddings().bias, getattr(base, "final_logits_bias", None)
    return own if final is None else final[0] if own is None else own + final[0]  # type: ignore[no-any-return]


def _adapter_types(model: nn.Module) -> set[str]:
    configs = getattr(model, "peft_config", {}).values()
    return {"ALORA" if getattr(each, "alora_invocation_tokens", None) else each.peft_type.value for each in configs}


def _probe_head(model: nn.Module, base: Any, head: nn.Linear) -> Shortcuts:
    """Put known values in place of the head's output, and read the scale and the cap from what comes out."""
    ids = torch.full((1, 2), min(3, head.out_features - 1), device=head.weight.device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if base.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    given = torch.tensor(_PROBE_LOGITS, device=ids.device).repeat(head.out_features // 8 + 1)[: head.out_features]

    def substitute(_: nn.Module, args: Any, output: Tensor) -> Tensor:
        return given.expand(output.shape).clone()

    with torch.enable_grad(), head.register_forward_hook(substitute):
        logits = read_logits(model(**inputs, use_cache=False))[0, -1]
    unknown = Shortcuts(no_head=f"{type(base).__name__} does more to its logits than scale and cap them")
    if logits.requires_grad or logits.shape != given.shape or len(given) < len(_PROBE_LOGITS):
        return unknown
    logits = logits.float() - getattr(base, "final_logits_bias", torch.zeros(1, 1, device=ids.device))[0]
    scale = 1.0 if hasattr(base, "final_logits_bias") else float(logits[1] / given[1])
    cap = float(logits[2]) if logits[2] < 0.5 * scale * given[2] else None
    expected = scale * given if cap is None else cap * torch.tanh(scale * given / cap)
    if not torch.allclose(logits, expected, rtol=1e-5, atol=1e-6):
        return unknown
    shortcuts = Shortcuts(scale=1.0 if abs(scale - 1) < 1e-6 else scale, cap=cap)
    with torch.no_grad():
        shortcuts.run(model, AsGiven(), inputs, inputs["attention_mask"].bool().cpu())
    return shortcuts


def _structure_against_packing(model: nn.Module, base: Any) -> str | None:
    """Packing is safe where positions meet only in attention, and attention obeys the mask and the position ids."""
    config = base.config.get_text_config()
    if base.config.is_encoder_decoder:
        return "it is an encoder-decoder"
    if not uses_attention_interface(base) or "position_ids" not in forward_parameters(base):
        return f"{type(base).__name__} treats attention or positions in its own way"
    if attention_implementation(config) != "sdpa":
        return f"its attention is {attention_implementation(config)}, not sdpa"
    if set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return "not all its layers are plain attention"
    if others := _adapter_types(model).difference(_POSITIONWISE_ADAPTERS):
        return f"its adapter is {others.pop()}"
    for name, module in base.get_decoder().named_modules():
        home = type(module).__module__
        known = isinstance(module, _POSITIONWISE) or home.startswith(_POSITIONWISE_FILES)
        if (home.startswith("torch.") and not known) or isinstance(module, nn.MultiheadAttention | nn.Conv1d):
            return f"{name} is a {type(module).__name__}, which may mix positions"
    return None


@torch.no_grad()
def _probe_packing(model: nn.Module, shortcuts: Shortcuts, device: torch.device) -> str | None:
    """Three rows, two of which share a prompt, must come out of a pack as they do on their own."""
    ids = torch.tensor([[3, 4, 5, 6, 7], [7, 5, 3, 4, 6], [7, 5, 6, 3, 5]], device=device)
    batch, mask = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, torch.ones(ids.shape, dtype=torch.bool)
    (pack,) = packs(mask, [0, 1, 1], prompt_width=2, limit=ids.numel())
    alone, head, _ = shortcuts.run(model, AsGiven(), batch, mask)
    try:
        packed, _, _ = shortcuts.run(model, Packed(pack), batch, mask)
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        return f"it can't take a packed row ({error})"
    index = torch.zeros(mask.shape, dtype=torch.long)
    pack.fill_index(index, 0)
    coarse = head.dtype.itemsize < 4 or (device.type != "cpu" and torch.get_float32_matmul_precision() != "highest")
    difference = (packed[0, index.to(device)] - alone).float().norm() / alone.float().norm()
    return None if difference < (3e-2 if coarse else 1e-4) else "its rows change when they are packed"
