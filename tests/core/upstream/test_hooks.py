"""The private methods of `Trainer` and `GRPOTrainer` that we override. If one fails, read upstream's new method."""

import inspect
import sys

import pytest
import torch
from torch import nn
from transformers import Trainer
from transformers.trainer_jit_checkpoint import JITCheckpointCallback
from trl import GRPOTrainer

from trainersmith.core.upstream import tensors
from trainersmith.trainers.hooked import HookedTrainer
from trainersmith.trainers.hooked_grpo import HookedGRPOTrainer

import tiny
from swaps import JOBS

OF_TRAINER = {
    "_clip_grad_norm": "model",
    "_finalize_training": "trial num_train_samples start_time",
    "_get_collator_with_removed_columns": "data_collator description",
    "_get_dataloader": "dataset description batch_size sampler_fn is_training dataloader_key",
    "_get_grad_norm": "model grad_norm",
    "_get_output_dir": "trial",
    "_init_training_state": "max_steps num_update_steps_per_epoch num_train_epochs resume_from_checkpoint trial",
    "_inner_training_loop": "batch_size args resume_from_checkpoint trial ignore_keys_for_eval",
    "_load_best_model": "",
    "_load_from_checkpoint": "resume_from_checkpoint model",
    "_load_optimizer_and_scheduler": "checkpoint",
    "_load_rng_state": "checkpoint",
    "_maybe_log_save_evaluate": "tr_loss grad_norm model trial epoch ignore_keys_for_eval start_time learning_rate",
    "_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
    "_prepare_inputs": "inputs",
    "_push_from_checkpoint": "checkpoint_folder",
    "_remove_unused_columns": "dataset description",
    "_run_epoch": (
        "model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial ignore_keys_for_eval "
        "start_time resume_from_checkpoint epochs_trained steps_trained_in_current_epoch"
    ),
    "_save": "output_dir state_dict",
    "_save_checkpoint": "model trial",
    "_set_signature_columns_if_needed": "",
    "_track_num_input_tokens": "inputs",
}
OF_GRPO = {
    "_calculate_rewards": "inputs prompts completions completion_ids_list",
    "_compute_loss": "model inputs",
    "_generate": "prompts",
    "_generate_and_score_completions": "inputs",
    "_generate_single_turn": "prompt_ids images multimodal_fields num_generations has_tool_images",
    "_get_per_token_logps_and_entropies": (
        "model input_ids attention_mask logits_to_keep batch_size compute_entropy compute_aux_loss pixel_values "
        "image_grid_thw num_images pixel_attention_mask spatial_shapes num_tiles image_sizes token_type_ids "
        "mm_token_type_ids image_position_ids sampling_mask"
    ),
    "_get_train_sampler": "dataset",
    "_init_training_state": "max_steps num_update_steps_per_epoch num_train_epochs resume_from_checkpoint trial",
    "_prepare_inputs": "generation_batch",
    "_run_epoch": (
        "model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial ignore_keys_for_eval "
        "start_time resume_from_checkpoint epochs_trained steps_trained_in_current_epoch"
    ),
    "_tokenize_prompts": "prompts",
    "_tool_call_loop": "prompts prompt_ids completion_ids completions logprobs sampling_mask images multimodal_fields",
}
PAIRS = [(HookedTrainer, Trainer, OF_TRAINER, JOBS[0]), (HookedGRPOTrainer, GRPOTrainer, OF_GRPO, JOBS[-2])]
both = pytest.mark.parametrize(("ours", "upstream", "pinned", "job"), PAIRS, ids=["Trainer", "GRPOTrainer"])


def overridden(ours, upstream):
    parents = Trainer.__mro__ if upstream is Trainer else (*HookedTrainer.__mro__, *upstream.__mro__)
    names = {name for cls in ours.__mro__ if cls not in parents for name in vars(cls)}
    return [name for name in names if inspect.isfunction(getattr(upstream, name, None)) and name[:2] != "__"]


@both
def test_each_private_method_that_we_override_has_the_signature_that_we_know(ours, upstream, pinned, job):
    names = [name for name in overridden(ours, upstream) if name.startswith("_")]
    assert {name: " ".join(list(inspect.signature(getattr(upstream, name)).parameters)[1:]) for name in names} == pinned


@both
def test_upstream_still_calls_each_method_that_we_override(ours, upstream, pinned, job):
    """The stock trainer runs, so that none of the calls can be our own."""
    called = set()

    def spy(name):
        def method(self, *args, **kwargs):
            if sys._getframe(1).f_globals["__name__"].startswith(("transformers.", "trl.", "accelerate.")):
                called.add(name)
            return getattr(upstream, name)(self, *args, **kwargs)

        return method

    called_by_users = {"train", "hyperparameter_search", "create_model_card", "push_to_hub"}
    names = {*pinned, *overridden(ours, upstream)} - called_by_users
    cls = type("Spy", (upstream,), {name: spy(name) for name in names})
    settings = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    settings |= {"max_grad_norm": 1.0}
    settings |= {"load_best_model_at_end": True, "beta": 0.0} if job.is_grpo else {"load_best_model_at_end": True}

    def trainer(**keywords):
        given = {name: value for name, value in job.keywords().items() if name != "loss"}
        model = {"model": job.model()} if job.is_grpo else {"model_init": lambda: job.model()}
        data = job.trainer().train_dataset.select([0, 1] * 8)
        return cls(args=job.trainer(settings).args, train_dataset=data, **model, **given, **keywords)

    trainer(eval_dataset=job.rows[:2] * 2).train()
    resumed = trainer(eval_dataset=job.rows[:2] * 2)
    resumed.train("out/checkpoint-1")
    if job.is_grpo:
        called |= {"_tool_call_loop"} & set(GRPOTrainer._generate.__code__.co_names)
    else:
        # Pushing needs the Hub, so this one is looked for in the source.
        called |= {"_push_from_checkpoint"} & set(Trainer._save_checkpoint.__code__.co_names)
    assert names - called == set()


def test_the_private_attributes_that_we_read_are_there():
    plain = Trainer(
        tiny.lm(), tiny.arguments(enable_jit_checkpoint=True), None, [{"input_ids": [3, 4], "labels": [3, 4]}]
    )
    plain.train()
    manager = plain.pop_callback(JITCheckpointCallback).jit_manager
    assert {"_loss_shifts_labels", "_signature_columns", "_tr_loss", "_train_batch_size"} <= vars(plain).keys()
    assert {"_original_sigterm_handler", "is_checkpoint_requested"} <= vars(manager).keys()
    assert list(inspect.signature(plain._get_num_items_in_batch).parameters) == ["batch_samples", "device"]
    grpo = JOBS[-2].trainer({"beta": 0.0}, GRPOTrainer)
    assert {
        "_buffered_inputs",
        "_entropy_bonus_enabled",
        "_metrics",
        "_pending_extra_logs",
        "_step",
        "_tokenizer",
    } <= vars(grpo).keys()


def test_what_we_read_of_tensors_and_modules_means_what_we_take_it_to():
    module = nn.BatchNorm1d(2)
    module.register_buffer("scratch", torch.zeros(1), persistent=False)
    before = tensors.times_changed(module.running_mean)
    tensors.copy_all([tensors.buffer_table(module)["running_mean"]], [torch.ones(2)])

    assert module.running_mean.tolist() == [1, 1] and tensors.times_changed(module.running_mean) > before
    assert [tensors.is_saved_buffer(module, name) for name in ("running_mean", "scratch")] == [True, False]
    assert tensors.base_of_view(module.weight[:1]) is module.weight
    assert [tensors.name_without_wrappers(name) for name, _ in torch.compile(module).named_parameters()] == [
        "weight",
        "bias",
    ]
