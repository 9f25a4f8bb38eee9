"""GRPO on prompts that hold vectors."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

from ...core.rollouts.policy import check_policy
from ...core.rollouts.rows import ROW_NUMBER, Prompts, as_row
from ...core.rollouts.scores import Sequences
from ...core.sampling.loop import first_of_each
from ...core.upstream.engine import unwrap
from ...errors import DataError, ModelError, SettingError
from ...models.prompted_files import MANIFEST
from ...models.prompted_lm import PromptedLM
from ..prompted import PromptedTrainer, as_prompted, language_model
from ..signatures import extends
from .custom import CustomGRPOTrainer

_TOKEN_ONLY_ARGUMENTS = ("tools", "rollout_func", "environment_factory")


class EmbedsGRPOTrainer(PromptedTrainer, CustomGRPOTrainer):
    """A `GRPOTrainer` for rows with `prompt_embeds`, a `prompt` or both.

    The vectors go where the prompt says `<embeds>`, otherwise in front of it. Override `embed_prompt` to build the
    prompt another way. `self.model` is a `PromptedLM`.

    Args:
        prompt_encoder: A module from the padded vectors to the language model's hidden size. It trains with the rest.
        ref_model: The reference for the KL term, a `PromptedLM`. By default, a frozen copy of the policy as passed.

    The other arguments are `GRPOTrainer`'s. `model` may also be a `PromptedLM`, or a folder where one was saved.
    """

    _prompt_argument = "inputs_embeds"

    @extends(CustomGRPOTrainer.__init__)
    def __init__(
        self, *args: Any, prompt_encoder: nn.Module | None = None, ref_model: nn.Module | None = None, **kwargs: Any
    ) -> None:
        given = self._by_name(*args, **kwargs)
        for name in _TOKEN_ONLY_ARGUMENTS:
            if given.get(name):
                raise SettingError(f"{name}= works on token ids, so it would lose the prompts' vectors. Leave it out.")
        if isinstance(given["model"], str | Path):
            given = _with_model_loaded(given, prompt_encoder)
        model = given["model"]
        check_policy(model.lm if isinstance(model, PromptedLM) else model, "inputs_embeds")
        model = given["model"] = as_prompted(model, prompt_encoder)
        if (peft_config := given.pop("peft_config", None)) is not None:
            model.lm = _with_adapter(model.lm, peft_config, getattr(given.get("args"), "seed", 42))
        if ref_model is not None and not isinstance(ref_model, PromptedLM):
            if model.prompt_encoder is not None:
                raise ModelError("ref_model needs a prompt encoder too. Pass PromptedLM(reference_lm, its_encoder).")
            ref_model = PromptedLM(ref_model)
        super().__init__(**given, ref_model=ref_model)
        self._collator = self._embeds_collator()

    def _why_not_stock(self, model: Any, peft_config: Any) -> str:
        return "its prompts are embeddings"

    def _language_model(self, model: nn.Module) -> nn.Module:
        return language_model(model)

    def _check_prompts(self, prompts: Prompts) -> None:
        for row in prompts.rows:
            # TRL and the reward functions expect one.
            row["prompt"] = row.get("prompt") or ""

    def _collate_prompts(self, rows: list[Any]) -> Mapping[str, Any]:
        rows = [as_row(row, place) for place, row in enumerate(rows)]
        return self._collator([{k: v for k, v in row.items() if k not in ("completion", ROW_NUMBER)} for row in rows])

    def _prompt_ids(self, prompts: Prompts) -> list[list[int]]:
        """The text's tokens, which TRL counts and pads. It needs at least one."""
        firsts, copies = first_of_each(prompts.groups)
        batch = self._collate_prompts([prompts.rows[first] for first in firsts])
        ids = [row[mask.bool()].tolist() for row, mask in zip(batch["prompt_ids"], batch["prompt_mask"], strict=True)]
        return [ids[copy] or [self._text_tokenizer.pad_token_id] for copy in copies]

    def _embed_groups(self, model: nn.Module, rows: list[Any], groups: list[int]) -> tuple[Tensor, Tensor]:
        """Each row's prompt, embedded once for its group."""
        firsts, copies = first_of_each(groups if self._settings.fast_path else range(len(rows)))
        batch = self._prepare_inputs(self._collate_prompts([rows[first] for first in firsts]))
        embeds, mask = self._embedded_prompt(model, batch, room=1)
        index = torch.tensor(copies, device=embeds.device)
        return embeds.index_select(0, index), mask[index]

    def _prompt_inputs(
        self, model: nn.Module, prompt_ids: list[list[int]], prompts: Prompts | None
    ) -> dict[str, Tensor]:
        assert prompts is not None, "only tool calls, which are refused, sample without rows"
        embeds, mask = self._embed_groups(model, prompts.rows, prompts.groups)
        return {"inputs_embeds": embeds, "attention_mask": mask}

    def _scoring_inputs(self, model: nn.Module, sequences: Sequences) -> tuple[dict[str, Any], Tensor | None]:
        if not sequences.rows:
            raise DataError(
                "These token ids aren't the trainer's current batch, so their prompts' vectors are unknown. In an "
                "override of compute_loss, score the batch whole and in its order."
            )
        embeds, mask = self._embed_groups(model, sequences.rows, sequences.groups)
        prompted: Any = unwrap(model)
        completions = prompted.get_input_embeddings()(sequences.completion_ids)
        inputs = {
            "inputs_embeds": torch.cat([embeds, completions.to(embeds.dtype)], dim=1),
            "attention_mask": torch.cat([mask, sequences.completion_mask], dim=1),
        }
        return inputs, mask.new_tensor(sequences.groups)


def _with_model_loaded(given: dict[str, Any], prompt_encoder: nn.Module | None) -> dict[str, Any]:
    """The trainer's arguments, with the model that they name and, unless they have one, its tokenizer."""
    name, config = str(given["model"]), given.get("args")
    trust = {"trust_remote_code": getattr(config, "trust_remote_code", False)}
    loaded = dict(given)
    if (Path(name) / MANIFEST).exists():
        loaded["model"] = PromptedLM.from_pretrained(name, prompt_encoder=prompt_encoder)
    else:
        kwargs = {"dtype": torch.float32, **trust, **(getattr(config, "model_init_kwargs", None) or {})}
        if (quantization := loaded.pop("quantization_config", None)) is not None:
            kwargs["quantization_config"] = quantization
        loaded["model"] = AutoModelForCausalLM.from_pretrained(name, **kwargs)
    if given.get("processing_class") is None:
        loaded["processing_class"] = AutoTokenizer.from_pretrained(name, **trust)
    return loaded


def _with_adapter(lm: Any, peft_config: Any, seed: int) -> nn.Module:
    import peft

    if isinstance(lm, peft.PeftModel):
        raise SettingError("The language model already has an adapter. Leave peft_config= out, or merge it first.")
    set_seed(seed)
    adapted: nn.Module = peft.get_peft_model(lm, peft_config)
    return adapted
