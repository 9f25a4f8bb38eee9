"""What `Trainer` does between steps, with its private methods turned into named hooks: saving, loading and reports."""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from transformers import PreTrainedModel
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import (
    unwrap_peft_model,
)

from ..core.averaging import AVERAGES_NAME, MODEL_FOLDER
from ..core.checkpoints import weights
from ..core.checkpoints.card import complete_card, keep_rows_private
from ..core.checkpoints.progress import Progress
from ..core.checkpoints.run_folder import final_path
from ..core.checks.snapshot import restoring
from ..core.model.modes import FrozenModules, evaluating
from ..core.model.stand_ins import as_transformers_model
from ..core.objective.diagnosis import Diagnosis, TermGradients, as_in_training
from ..core.objective.side_optimizer import settle_weights
from ..core.signatures import overrides
from ..core.upstream.attributes import temporarily
from ..core.upstream.engine import is_sharded_at_load, unwrap
from ..core.upstream.optimizers import save_layers
from ..errors import SettingError
from ..losses.base import components
from ..models.boundary.randomness import RandomState
from .hooked_loop import HookedLoop


class HookedTrainer(HookedLoop):
    """The parent of every trainer."""

    # ---- The hooks ----

    def _rehearse_step(self, gradients: TermGradients, modes: Callable[[], None]) -> dict[str, Any]:
        """Compute one step's losses, and return further fields of its `Diagnosis`. `modes` sets those for training."""
        raise NotImplementedError

    def _save_model_files(self, folder: Path, state_dict: dict[str, Any] | None) -> dict[str, Any] | None:
        """Add files to a saved model, and return the weights that are left for `Trainer` to write."""
        return state_dict

    def _save_run_files(self, folder: Path) -> None:
        """Add to a checkpoint what only a resume needs. Every process calls this."""

    # ---- Diagnosis ----

    def diagnose(self) -> Diagnosis:
        """Run one step's batches, and report what each term does to the model. Nothing is changed."""
        if self._is_sharded or self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise SettingError(
                "diagnose needs each term's whole gradient, which this engine keeps. Call it without one."
            )
        if self.train_dataset is None:
            raise SettingError("diagnose runs a training step, so it needs a train_dataset.")
        self._ours.setting_up.close()  # A callback may call this while the model still has a stand-in for its config.
        model, loss = unwrap(self.model), self._companions.loss
        loss.prepare(model)
        adds = any(hasattr(self, name) and overrides(self, name) for name in ("compute_loss", "_compute_loss"))
        gradients, frozen = TermGradients(model, loss.module, adds), FrozenModules(model)

        def modes() -> None:
            model.train()
            if self._settings.keep_frozen_in_eval:
                frozen.hold()

        caveat = None
        if overrides(self, "training_step"):
            caveat = (
                f"{type(self).__name__}.training_step wasn't run, because it may change weights. diagnose calls "
                "compute_loss, without what that override does to the batch, the loss or the gradient."
            )
        with evaluating(model), ExitStack() as stack:
            # This comes before the copy, because a module may unmerge its weights when it starts to train.
            modes()
            stack.callback(frozen.release)
            stack.enter_context(self._leaving_no_trace())
            stack.enter_context(temporarily(self._ours, term_gradients=gradients))
            stack.enter_context(as_in_training(model, self.processing_class, self.accelerator))
            try:
                details = self._rehearse_step(gradients, modes)
            except Exception as error:
                if caveat:
                    error.add_note(caveat)
                raise
            paths = [name for name, status in self.fast_path_report().items() if status.on]
        return replace(gradients.diagnosis(self.accelerator), fast_paths=paths, caveat=caveat, **details)

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        """In this block a step runs apart from any run. After it, the trainer and the user's objects are as before."""
        collators = [self.data_collator, *getattr(self._ours, "collators", {}).values()]
        losses = [self._companions.loss.module, *components(self._whole_loss()), *getattr(self, "reward_funcs", ())]
        apart = {"drivers": {}, "progress": Progress(), "safeguards": None, "scorer": None}
        fitted: dict[str, Any] = {}
        with ExitStack() as stack:
            # An autoencoder fits its collator only once, when it first reads the data.
            stack.callback(vars(self).update, fitted)
            stack.enter_context(restoring([self, *collators, *losses]))
            stack.callback(lambda: fitted.update(data_collator=self.data_collator))
            stack.enter_context(RandomState(self.args.device).replayed())
            stack.enter_context(temporarily(self._ours, **apart))
            self.state = copy.deepcopy(self.state)
            yield

    @contextmanager
    def _first_batches(self) -> Iterator[Iterator[Any]]:
        """The batches of a new training loader, of which accelerate keeps no record."""
        batches = iter(loader := self.get_train_dataloader())
        if not self.state.max_steps:
            # A weight's schedule may read the run's length.
            self.state.num_train_epochs, *_, self.state.max_steps = self.set_initial_training_values(self.args, loader)
        try:
            yield batches
        finally:
            if loader in self.accelerator.gradient_state.dataloader_references:
                cast(Any, loader).end()

    # ---- Saving ----

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        run_folder, best = self._run_folder(trial), self.state.best_model_checkpoint
        try:
            with run_folder.saving(self.state.global_step, **self._ours.progress.manifest_entries()) as staged:
                self._ours.staging_folder = staged.parent
                super()._save_checkpoint(model, trial)
                if self.args.should_save:
                    self._companions.save(unwrap(self.model), staged, for_resume=not self.args.save_only_model)
                if not self.args.save_only_model:
                    self._ours.progress.position.save(staged, self.args.process_index)
                    if self._fast_paths is not None:
                        self._fast_paths.cooldown.save(staged, self.args.process_index)
                    save_layers(self.optimizer, staged)
                    self._save_run_files(staged)
                # Upstream looked for the best checkpoint in the staging folder.
                found = run_folder.path / f"checkpoint-{self.state.best_global_step}"
                if found.name == staged.name or found.exists():
                    self.state.best_model_checkpoint = str(found)
                    if self.args.should_save:
                        self.state.save_to_json(str(staged / TRAINER_STATE_NAME))
            best = self.state.best_model_checkpoint
        finally:
            self._ours.staging_folder, self.state.best_model_checkpoint = None, best
        self._ours.progress.note_saved()
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(final_path(staged)))
        run_folder.rotate(self.args.save_total_limit, keep=[final_path(staged), Path(best or final_path(staged))])

    def _get_output_dir(self, trial: Any) -> str:
        return os.fspath(self._ours.staging_folder or super()._get_output_dir(trial))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save as `Trainer.save_model` does. A loss's parameters and a moving average are saved beside the model."""
        model, folder = unwrap(self.model), Path(output_dir or str(self.args.output_dir))
        settle_weights(self.optimizer)
        # A checkpoint holds these two in a form that it can resume from.
        if self._ours.staging_folder is None and self.args.should_save:
            self._companions.loss.save(model, folder)
        if self._ours.staging_folder is None and (average := self._companions.average(model, check=True)):
            with average.in_source():
                super().save_model(str(folder / MODEL_FOLDER), _internal_call=True)
        if not is_sharded_at_load(model) or isinstance(unwrap_peft_model(model), PreTrainedModel):
            super().save_model(output_dir, _internal_call)
            return
        # `save_pretrained` gathers the shards of a transformers model. Nothing does for a module around one.
        options = StateDictOptions(full_state_dict=True, cpu_offload=not self.args.save_on_each_node)
        self._save(output_dir, get_model_state_dict(model, options=options))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        model, folder = unwrap(self.model), Path(output_dir or str(self.args.output_dir))
        # DeepSpeed passes an empty dict when it can't gather the weights, and saves them in its own format.
        if self.args.should_save and state_dict != {}:
            folder.mkdir(parents=True, exist_ok=True)
            state_dict = self._save_model_files(folder, state_dict)
            if hasattr(model, "peft_config"):
                weights.save_beside_adapter(model, state_dict or model.state_dict(), folder)
            elif not is_sharded_at_load(model):
                state_dict = weights.saveable(model, state_dict)
        super()._save(output_dir, state_dict)

    # ---- Loading ----

    def load_model(self, folder: str | os.PathLike[str]) -> None:
        """Load what `save_model` or a checkpoint holds into this trainer's model, and into its loss's parameters."""
        if self._is_sharded:
            raise SettingError(
                "The model is sharded, so load_model can't fill it. Pass resume_from_checkpoint to train."
            )
        model, folder = unwrap(self.model), Path(folder)
        average, has_averages = self._companions.average(model), (folder / AVERAGES_NAME).exists()
        if average and not has_averages:
            # `save_model` writes the average as a model of its own.
            weights.load_weights(model, folder / MODEL_FOLDER if (folder / MODEL_FOLDER).is_dir() else folder)
            average.take_source()
        weights.load_weights(model, folder)
        self._companions.loss.load(model, folder)
        if average and has_averages:
            average.load(folder)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        self._load_weights(
            resume_from_checkpoint, partial(super()._load_from_checkpoint, resume_from_checkpoint, model)
        )

    def _load_best_model(self) -> None:
        settle_weights(self.optimizer)
        self._load_weights(str(self.state.best_model_checkpoint), super()._load_best_model)
        self._companions.load(unwrap(self.model), Path(str(self.state.best_model_checkpoint)))

    def _load_weights(self, folder: str, load_upstream: Callable[[], None]) -> None:
        model, has_engine = unwrap(self.model), self.is_deepspeed_enabled or self.is_fsdp_enabled
        if weights.is_plain(model, Path(folder)) and not has_engine:
            weights.load_weights(model, folder)
            return
        load_upstream()

    # ---- The Hub ----

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Write upstream's card, for any module, and add the loss's terms and how to load the model."""
        with as_transformers_model(self.model):
            super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero():
            file, terms = Path(str(self.args.output_dir), "README.md"), self._ours.term_log.names
            complete_card(file, unwrap(self.model), type(self).__name__, terms, self.hub_model_id)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        """Push as `Trainer.push_to_hub` does, without the samples and pictures of evaluation rows."""
        if self.is_world_process_zero():
            keep_rows_private(Path(str(self.args.output_dir)))
        return super().push_to_hub(*args, **kwargs)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._ours.staging_folder is None and self.is_world_process_zero():
            keep_rows_private(Path(str(self.args.output_dir)))
            super()._push_from_checkpoint(checkpoint_folder)
