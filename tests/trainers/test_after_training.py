"""Any module, after training: loading it in a fresh process, generating, and its card."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers.trainer
from torch import nn

import trainersmith as ts

import jobs
import policies
import swaps
import tiny
from wrappers import Wrapper

PROMPTS = ["abc", "hello there"]


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, outputs, batch):
        return {"fit": ts.Term(-self.scale * outputs.log_probs, "token"), "size": self.scale.square()}


def supervised(model, cls=ts.CausalLMTrainer, rows=None, **given):
    return cls(
        model, tiny.arguments(logging_steps=500), None, rows or jobs.pairs(), processing_class=tiny.tokenizer(), **given
    )


def with_lora():
    return peft.get_peft_model(Wrapper(), peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))


BUILDERS = {
    "wrapper": lambda: supervised(Wrapper()),
    "wrapper with LoRA": lambda: supervised(with_lora()),
    "prompt encoder": lambda: supervised(
        tiny.lm(), ts.EmbedsTrainer, jobs.with_vectors(jobs.pairs()), prompt_encoder=jobs.projector()
    ),
    "loss with parameters": lambda: supervised(Wrapper(), loss=Tempered()),
    "GRPO on a wrapper": lambda: policies.trainer(Wrapper()),
    "GRPO on an encoder-decoder": lambda: policies.trainer(swaps.t5()),
    "GRPO on vectors": swaps.JOBS[-1].trainer,
}


def state_of(trainer):
    prompts = [{"prompt": text} for text in PROMPTS]
    prompts = jobs.with_vectors(prompts) if hasattr(trainer, "embed_prompt") else PROMPTS
    loss = trainer.loss.state_dict() if isinstance(trainer.loss, nn.Module) else {}
    return {"model": trainer.model.state_dict(), "loss": loss}, trainer.generate(prompts, max_new_tokens=4)


class Hub:
    """Each repository is a folder. Like the Hub, it leaves out what the `.gitignore` of an upload names."""

    def create_repo(self, name, **_):
        return SimpleNamespace(repo_id=f"someone/{name}")

    def upload_folder(self, folder_path, repo_id, **_):
        rules = Path(folder_path, ".gitignore")
        patterns = rules.read_text().split() if rules.exists() else []
        shutil.copytree(folder_path, repo_id, dirs_exist_ok=True)
        for file in [file for each in patterns if each[0] != "!" for file in Path(repo_id).glob(each.lstrip("/"))]:
            file.unlink()
        return SimpleNamespace(done=lambda: True)


def load_and_push_all():
    transformers.trainer.hf_api = Hub
    for name, build in BUILDERS.items():
        torch.manual_seed(0)
        (trainer := build()).load_model(name)
        torch.save(state_of(trainer), f"{name}.pt")
        trainer.create_model_card()
        os.rename("out/README.md", f"{name}.md")
        trainer.train()
        trainer.push_to_hub()
        torch.save(state_of(trainer), f"{name} pushed.pt")
        os.rename("someone/out", f"{name} pushed")
        shutil.rmtree("out")


def test_a_fresh_process_loads_what_was_trained_writes_the_same_text_and_pushes_it_with_a_card():
    expected = {}
    for name, build in BUILDERS.items():
        torch.manual_seed(0)
        trainer = build()
        assert any(each.any() for each in tiny.trained_gradient(trainer).values())
        trainer.save_model(name)
        expected[name] = state_of(trainer)
    path = os.pathsep.join([tiny.PYTHONPATH, str(Path(__file__).parent)])
    # The garbage collector would walk all that the imports create, at every `train()` and at the exit.
    imports = f"import gc; gc.disable(); import {Path(__file__).stem} as each; gc.freeze()"
    subprocess.run(
        [sys.executable, "-c", f"{imports}; each.load_and_push_all(); gc.freeze()"],
        env=os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"},
        check=True,
    )

    for name, (weights, texts) in expected.items():
        loaded, written = torch.load(f"{name}.pt")
        torch.testing.assert_close(loaded, weights, rtol=0, atol=0)
        assert written == texts and "trainer.load_model(" in Path(f"{name}.md").read_text(encoding="utf-8")

        card = Path(f"{name} pushed/README.md").read_text(encoding="utf-8")
        assert 'trainer.load_model(huggingface_hub.snapshot_download("someone/out"))' in card
        assert ("`fit`, `size`" in card) == (name == "loss with parameters")
        assert "pipeline(" not in card or name == "GRPO on an encoder-decoder"
        torch.manual_seed(0)
        (trainer := BUILDERS[name]()).load_model(f"{name} pushed")
        torch.testing.assert_close(state_of(trainer)[0], torch.load(f"{name} pushed.pt")[0], rtol=0, atol=0)


def test_grpo_generates_what_the_model_does():
    model, tokenizer = tiny.lm(), tiny.tokenizer()
    alone = [
        model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=4)[0, len(text) :] for text in PROMPTS
    ]
    assert policies.trainer(model).generate(PROMPTS, max_new_tokens=4) == tokenizer.batch_decode(
        alone, skip_special_tokens=True
    )


def test_grpo_after_load_model_has_the_loaded_weights_as_its_reference():
    (first := supervised(tiny.lm())).train()
    first.save_model("saved")
    (grpo := policies.trainer(tiny.lm(), beta=0.1)).load_model("saved")
    grpo.train()
    assert policies.logged(grpo, "kl") == [pytest.approx(0, abs=1e-6)]


@pytest.mark.parametrize("folder", ["saved", "out/checkpoint-3"])
def test_load_model_brings_the_moving_average(folder):
    def build():
        args = jobs.arguments(max_steps=3, ema_decay=0.9)
        return ts.CausalLMTrainer(tiny.lm(), args, None, jobs.pairs(), jobs.pairs(), tiny.tokenizer())

    (first := build()).train()
    first.save_model("saved")
    (second := build()).load_model(folder)
    for name in "model", "ema_model":
        torch.testing.assert_close(getattr(second, name).state_dict(), getattr(first, name).state_dict())
    assert second.evaluate()["eval_loss"] == pytest.approx(first.evaluate()["eval_loss"])


@pytest.mark.parametrize("during_training", [False, True])
def test_a_push_leaves_out_the_samples_of_evaluation_rows(during_training, monkeypatch):
    monkeypatch.setattr(transformers.trainer, "hf_api", Hub)
    settings = {"predict_with_generate": True, "generation_max_length": 24, "push_to_hub": during_training}
    args = tiny.arguments(ts.CausalLMArguments, eval_strategy="steps", save_strategy="steps", **settings)
    trainer = ts.CausalLMTrainer(tiny.lm(), args, None, jobs.pairs(), jobs.pairs()[:1], tiny.tokenizer())
    Path("out/.gitignore").write_text("notes.txt")
    trainer.train()
    if not during_training:
        trainer.push_to_hub()
    assert list(Path("out/samples").iterdir()) and not list(Path("someone/out/samples").iterdir())
    assert Path("someone/out/model.safetensors").exists() and "notes.txt\n" in Path("out/.gitignore").read_text()


def test_a_buffer_beside_an_adapter_is_loaded_and_resumed():
    class Centred(jobs.Network):
        def __init__(self):
            super().__init__()
            self.register_buffer("steps", torch.zeros(()))

        def forward(self, x):
            return super().forward(x - self.steps.add_(1))

    def build(**settings):
        model = peft.get_peft_model(Centred(), peft.LoraConfig(target_modules=["0"]))
        args = jobs.arguments(accumulation=1, max_steps=3, **settings)
        return ts.LossTrainer(model, args, None, [{"x": torch.ones(4)}] * 4, loss=lambda outputs, batch: outputs.cos())

    (first := build()).train()
    first.save_model("saved")
    (loaded := build()).load_model("saved")
    (resumed := build(output_dir="resumed")).train("out/checkpoint-1")
    for each in loaded, resumed:
        assert each.model.steps == 3
        torch.testing.assert_close(each.model.state_dict(), first.model.state_dict(), rtol=0, atol=0)


def test_load_model_says_that_a_folder_lacks_the_losss_parameters(caplog):
    supervised(Wrapper()).save_model("saved")
    supervised(Wrapper(), loss=Tempered()).load_model("saved")
    assert "saved has no loss.safetensors" in caplog.text
