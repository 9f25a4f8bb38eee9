"""Every trainer, taken through the features of its parent with a plain `TrainingArguments` or `GRPOConfig`."""

import numpy as np
import peft
import pytest
import torch
from datasets import Dataset
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from transformers import EarlyStoppingCallback, TrainerCallback

import tiny
from swaps import JOBS

every_trainer = pytest.mark.parametrize("job", JOBS, ids=lambda job: job.name)
# GRPOTrainer takes no collator, `model_init` or `compute_metrics`.
supervised = pytest.mark.parametrize("job", [job for job in JOBS if not job.is_grpo], ids=lambda job: job.name)


def assert_trains_as_usual(job, trainer, tolerance=1e-4):
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), job.gradient(), tolerance)


@every_trainer
def test_callbacks_see_each_step_and_early_stopping_reloads_the_best_model(job):
    class Worsen(TrainerCallback):
        def __init__(self):
            self.weights = []

        def on_step_end(self, args, state, control, model, **kwargs):
            self.weights.append({name: value.clone() for name, value in model.state_dict().items()})

        def on_evaluate(self, args, state, control, metrics, **kwargs):
            metrics["eval_loss"] = float(state.global_step)

    settings = {"max_steps": 9, "learning_rate": 0.01, "load_best_model_at_end": True}
    settings |= {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    trainer = job.trainer(settings, callbacks=[worsen := Worsen(), EarlyStoppingCallback(2)])

    assert trainer.train().global_step == len(worsen.weights) == 3
    torch.testing.assert_close(trainer.model.state_dict(), worsen.weights[0])


@supervised
@pytest.mark.parametrize("by_batch", [False, True])
def test_compute_metrics_gets_every_row_after_preprocessing(job, by_batch):
    seen = []

    def compute_metrics(result, compute_result=True):
        assert len(result.predictions) == len(result.label_ids)
        seen.extend(np.asarray(result.predictions).tolist())
        return {"total": sum(seen)} if compute_result else None

    trainer = job.trainer(
        {"batch_eval_metrics": by_batch, "per_device_eval_batch_size": 2},
        compute_metrics=compute_metrics,
        preprocess_logits_for_metrics=lambda logits, labels: torch.full((len(labels),), 3.0),
    )

    assert trainer.evaluate()["eval_total"] == 5 * 3


@every_trainer
def test_a_dict_of_evaluation_sets_gives_each_its_own_figures(job):
    sets = {"a": Dataset.from_list(job.rows[:2]), "b": Dataset.from_list(job.rows[4:8])}
    together = job.trainer(eval_dataset=sets).evaluate()

    assert together["eval_a_loss"] == pytest.approx(job.trainer().evaluate(sets["a"])["eval_loss"])
    assert together["eval_a_loss"] != together["eval_b_loss"]


@every_trainer
def test_iterable_data_sets_train_and_evaluate(job):
    stream = Dataset.from_list(job.rows).to_iterable_dataset()
    trainer = job.trainer(train_dataset=stream, eval_dataset=stream.take(5))

    if not job.is_grpo:  # TRL shuffles a stream of evaluation prompts in another way
        assert trainer.evaluate()["eval_loss"] == pytest.approx(job.trainer().evaluate()["eval_loss"])
    assert_trains_as_usual(job, job.trainer(train_dataset=stream))
    assert np.isfinite(trainer.evaluate()["eval_loss"])


@every_trainer
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_loader_workers_change_nothing(job):
    assert_trains_as_usual(job, job.trainer({"dataloader_num_workers": 2}))


@supervised
def test_model_init_gives_each_run_a_fresh_model(job):
    expected = job.trainer()
    expected.train()

    def model_init():
        with torch.random.fork_rng():
            return job.model()

    trainer = job.trainer(model_init=model_init)
    for _ in range(2):
        trainer.train()
        torch.testing.assert_close(trainer.model.state_dict(), expected.model.state_dict())


@every_trainer
def test_an_optimizer_of_ones_own_is_used(job):
    model, keywords = job.model(), job.keywords()
    parameters = [*model.parameters(), *keywords.get("prompt_encoder", nn.Identity()).parameters()]
    trainer = job.trainer(model=model, **keywords, optimizers=(torch.optim.SGD(parameters, lr=0.5), None))

    doubled = {name: 2 * step for name, step in tiny.trained_gradient(trainer).items()}

    tiny.assert_same_gradient(doubled, job.gradient())


@every_trainer
def test_bf16_autocast_runs_the_model_in_bf16(job):
    trainer, dtypes = job.trainer({"bf16": True}), set()

    class NoteProducts(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if func is nn.functional.linear and result.requires_grad:
                dtypes.add(result.dtype)
            return result

    with NoteProducts():
        gradient = tiny.trained_gradient(trainer)

    assert dtypes == {torch.bfloat16}
    # Rounding changes what is sampled, and with it the gradient.
    if not job.is_grpo and job.name != "TextLossTrainer":
        tiny.assert_same_gradient(gradient, job.gradient(), 0.1)


@every_trainer
def test_activation_checkpointing_changes_nothing(job):
    trainer = job.trainer({"activation_checkpointing": True})
    assert_trains_as_usual(job, trainer)
    assert trainer.model.is_activation_checkpointing


@every_trainer
def test_torch_compile_compiles_and_changes_nothing(job):
    torch.compiler.reset()
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert_trains_as_usual(job, job.trainer({"torch_compile": True, "torch_compile_backend": "eager"}))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs


@every_trainer
def test_a_peft_model_trains_its_adapter_and_resumes(job):
    def trainer(**settings):
        config = peft.LoraConfig(r=2, target_modules=job.lora_targets)
        settings |= {"max_steps": 2, "learning_rate": 0.1, "save_strategy": "steps", "save_steps": 1}
        return job.trainer(settings, model=peft.get_peft_model(job.model(), config))

    whole, resumed = trainer(), trainer(output_dir="again")
    before = {name: value.clone() for name, value in whole.model.named_parameters()}
    whole.train()
    resumed.train("out/checkpoint-1")

    moved = {name for name, value in whole.model.named_parameters() if not torch.equal(value, before[name])}
    assert {"lora_" in name for name in moved if "prompt_encoder" not in name} == {True}
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())


@every_trainer
def test_tensorboard_gets_what_is_logged(job, tmp_path):
    trainer = job.trainer({"report_to": "tensorboard"})
    trainer.train()

    (folder,) = {file.parent for file in tmp_path.rglob("events.out.*")}
    events = EventAccumulator(str(folder)).Reload()
    for name, value in trainer.state.log_history[0].items():
        if name.endswith("loss"):
            assert events.Scalars(f"train/{name}")[0].value == pytest.approx(value, abs=1e-6)


@every_trainer
def test_an_override_of_compute_loss_may_build_on_ours(job):
    class Doubled(job.trainer_class):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            result = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
            return (2 * result[0], result[1]) if return_outputs else 2 * result

    halved = {name: step / 2 for name, step in tiny.trained_gradient(job.trainer(cls=Doubled)).items()}
    tiny.assert_same_gradient(halved, job.gradient())

    one_batch = {"per_device_eval_batch_size": 20}
    doubled, plain = (job.trainer(one_batch, cls).evaluate()["eval_loss"] for cls in (Doubled, None))
    assert doubled == pytest.approx(2 * plain, rel=1e-5, abs=1e-6)


@supervised
def test_a_collator_of_ones_own_is_used(job):
    ours, sizes = job.trainer().data_collator, []

    def collator(rows):
        sizes.append(len(rows))
        return ours(rows)

    assert_trains_as_usual(job, job.trainer(data_collator=collator))
    assert 4 in sizes
