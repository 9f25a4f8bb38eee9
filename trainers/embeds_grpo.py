"""GRPO on prompts that hold vectors."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from trl.trainer.grpo_trainer import GRPOTrainer

from ..collators.columns import pad
from ..collators.text import template_options
from ..core.prompting.prompt import Prompt
from ..core.rollouts.policy import check_policy, with_adapter, with_model_loaded
from ..core.rollouts.rows import ROW_NUMBER, Prompts, as_row
from ..core.rollouts.scores import Rollouts
from ..core.sampling.loop import first_of_each
from ..core.sequences.embeds import EmbedsFormat
from ..core.sequences.prompts import PromptEmbedder, as_prompted, language_model
from ..core.sequences.rows import prompt_row
from ..core.signatures import by_name, extends, overrides
from ..core.upstream.engine import unwrap
from ..errors import DataError, ModelError, SettingError
from ..models.embeds_as_ids import keep_token_meaning
from ..models.prompt_slots import Encoders
from ..models.prompted_lm import PromptedLM
from .grpo import CustomGRPOTrainer


class EmbedsGRPOTrainer(CustomGRPOTrainer):
    """A `GRPOTrainer` for rows with `prompt_embeds`, a `prompt` or both.

    The vectors go where the prompt says `<embeds>`, otherwise in front of it. Override `embed_prompt` to build the
    prompt another way. `self.model` is a `PromptedLM`.

    Args:
        prompt_encoder: A module from the padded vectors to the language model's hidden size. It trains with the rest.
            A dict gives each `<embeds:name>` its own.
        ref_model: The reference for the KL term, a `PromptedLM`. By default, a frozen copy of the policy as passed.

    The other arguments are `CustomGRPOTrainer`'s. `model` may also be a `PromptedLM`, or a folder where one was saved.
    """

    _prompt_argument = "inputs_embeds"

    @extends(CustomGRPOTrainer.__init__)
    def __init__(
        self, *args: Any, prompt_encoder: Encoders | None = None, ref_model: nn.Module | None = None, **kwargs: Any
    ) -> None:
        own = {name: kwargs.pop(name, None) for name in ("loss", "compute_metrics")}
        given = by_name(GRPOTrainer.__init__, *args, **kwargs)
        if given.get("rollout_func"):
            raise SettingError(
                "rollout_func= works on token ids, so it would lose the vectors. Override generate_completions instead."
            )
        if isinstance(given["model"], str | Path):
            given = with_model_loaded(given, prompt_encoder)
        model = given["model"]
        check_policy(model.lm if isinstance(model, PromptedLM) else model, "inputs_embeds")
        model = given["model"] = as_prompted(model, prompt_encoder)
        if (peft_config := given.pop("peft_config", None)) is not None:
            model.lm = with_adapter(model.lm, peft_config, getattr(given.get("args"), "seed", 42))
        if ref_model is not None and not isinstance(ref_model, PromptedLM):
            if model.prompt_encoder is not None:
                raise ModelError("ref_model needs a prompt encoder too. Pass PromptedLM(reference_lm, its_encoder).")
            ref_model = PromptedLM(ref_model)
        super().__init__(**given, **own, ref_model=ref_model)
        self._ours.collator = self._embedder.collator(self.processing_class)

    def embed_prompt(self, model: PromptedLM, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        """The prompts of a batch as `(inputs_embeds, attention_mask)`. Override it as in `EmbedsTrainer`."""
        return model.embed_prompt(batch)

    @property
    def _embedder(self) -> PromptEmbedder:
        return PromptEmbedder(self.model, self.embed_prompt, overrides(self, "embed_prompt"), self.accelerator)

    def _language_model(self, model: nn.Module) -> nn.Module:
        return language_model(model)

    @property
    def _token_format(self) -> EmbedsFormat:
        return EmbedsFormat(*self._format_parts(), self._embedder)

    # ---- The rows ----

    def _row_to_continue(self, prompt: Any) -> dict[str, Any]:
        return {**prompt_row(prompt, otherwise="prompt_embeds"), "completion": None}

    def _collate(self, rows: list[Any]) -> dict[str, Any]:
        rows = [as_row(row, place) for place, row in enumerate(rows)]
        rows = [{name: value for name, value in row.items() if name not in ("completion", ROW_NUMBER)} for row in rows]
        template = {"chat_template": self.chat_template} if self.chat_template else {}
        if options := template | dict(cast(Any, self.chat_template_kwargs)):
            rows = [row | {"chat_template_kwargs": options | template_options(row)} for row in rows]
        batch: dict[str, Any] = self._ours.collator(rows)
        return batch

    def _check_rows(self, rows: list[Any]) -> None:
        self._embedder.check_batch(self._to_device(self._collate(rows)))

    def _check_prompts(self, prompts: Prompts) -> None:
        for row in prompts.rows:
            # TRL and the reward functions expect one, and an environment writes into a chat.
            row["prompt"] = row.get("prompt") or (
                [{"role": "user", "content": ""}] if self.environment_factories else ""
            )

    @property
    def _feature_for_token_ids(self) -> None:
        return None

    def _note_tools(self, prompts: Prompts, chats: list[Any], tools: list[str]) -> None:
        prompts.add({"prompt": chats, "tools": tools})

    def _prompt_ids(self, prompts: Prompts) -> list[list[int]]:
        """The text's tokens, which TRL counts and pads. It needs at least one."""
        firsts, copies = first_of_each(prompts.groups)
        batch = self._collate([prompts.rows[first] for first in firsts])
        ids = [row[mask.bool()].tolist() for row, mask in zip(batch["prompt_ids"], batch["prompt_mask"], strict=True)]
        return [ids[copy] or [self._text_tokenizer.pad_token_id] for copy in copies]

    # ---- Sampling and scoring ----

    def _prompt_inputs(self, model: nn.Module, ids: list[list[int]], prompts: Prompts | None) -> dict[str, Tensor]:
        own = [] if prompts is None else self._prompt_ids(prompts)
        if prompts is None or own != [
            row[: len(start)] if self.tools else row for row, start in zip(ids, own, strict=False)
        ]:
            raise DataError(
                "An override has changed the prompts' tokens, but the prompts are embedded from the data set's rows, "
                "so that would have no effect. Change the rows, or override embed_prompt."
            )
        prompt = self._embed_groups(model, prompts.rows, prompts.groups)
        # After a tool's call, the turns so far follow the prompt.
        turns = [torch.tensor(row[len(start) :], dtype=torch.long) for row, start in zip(ids, own, strict=True)]
        if any(map(len, turns)):
            real = pad([torch.ones_like(turn) for turn in turns])
            prompt = prompt.followed_by(unwrap(model), pad(turns).to(self.args.device), real).padded("left")
        return prompt.inputs()

    def _scoring_inputs(self, model: nn.Module, sequences: Rollouts) -> tuple[dict[str, Any], Tensor | None]:
        if not sequences.rows:
            raise DataError(
                "These token ids aren't the trainer's current batch, so their prompts' vectors are unknown. In an "
                "override, keep every column of the batch with its rows, and score the batch whole and in its order."
            )
        # A teacher that is a bare language model reads the policy's prompt.
        prompted = model if isinstance(unwrap(model), PromptedLM) else unwrap(self.model)
        prompt = self._embed_groups(prompted, sequences.rows, sequences.groups)
        if prompted is not model:
            keep_token_meaning(unwrap(model), prompt.conditions)
        inputs = prompt.scoring_inputs(unwrap(model), sequences.completion_ids, sequences.completion_mask)
        return inputs, torch.tensor(sequences.groups)

    def _embed_groups(self, model: nn.Module, rows: list[Any], groups: list[int]) -> Prompt:
        """Each row's prompt, embedded once for its group."""
        firsts, copies = first_of_each(groups if self._settings.fast_path else range(len(rows)))
        batch = self._to_device(self._collate([rows[first] for first in firsts]))
        return Prompt.of(self._embedder(model, batch)).take(copies)

    # ---- Starting and saving ----

    def _begin_run(self, resumed_from: Path | None) -> None:
        super()._begin_run(resumed_from)
        self._embedder.begin_training(self.train_dataset if self._settings.run_checks else None, self._collate)

    def _save_model_files(self, folder: Path, state_dict: dict[str, Any] | None) -> dict[str, Any]:
        return self._embedder.save(folder, state_dict)
