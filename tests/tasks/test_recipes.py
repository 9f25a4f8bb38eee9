"""Every task from files to predictions, which a second `TaskTrainer` must repeat from the saved model."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, Wav2Vec2FeatureExtractor

import trainersmith
from trainersmith import TaskTrainer
from trainersmith.errors import CheckpointError, DataError, ModelError, SettingError

import tiny


def write_lines(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def reloaded(task, **keywords):
    return TaskTrainer(task=task, output_dir="elsewhere", use_cpu=True, disable_tqdm=True).predict("run", **keywords)


def vector_rows():
    return [{"prompt_embeds": [[float(n % 2), float(1 - n % 2), 0.5]], "completion": "ab"[n % 2]} for n in range(8)]


def test_general_fits_a_line_from_a_table(quick):
    class Line(nn.Module):
        def __init__(self):
            super().__init__()
            self.slope = nn.Parameter(torch.zeros(()))

        def forward(self, x):
            return self.slope * x

    Path("line.csv").write_text("x,y\n" + "".join(f"{x / 4},{3 * x / 4}\n" for x in range(8)))
    settings = quick | {
        "max_steps": 20,
        "optim": "sgd",
        "learning_rate": 0.4,
        "max_grad_norm": 0,
        "save_strategy": "no",
    }
    task = TaskTrainer(
        settings, model=Line(), train_dataset="line.csv", loss=lambda out, batch: (out - batch["y"]) ** 2
    )
    task.train()
    assert type(task.trainer) is trainersmith.LossTrainer
    np.save("x.npy", np.array([1.0, 2.0]))
    for data in ("x.npy", [{"x": 1.0}, {"x": 2.0}]):
        np.testing.assert_allclose(task.predict(input_data=data)["predictions"], [3, 6], atol=0.01)


def test_general_pads_audio_with_the_audio_processor(quick):
    class Loudness(nn.Linear):
        def forward(self, input_values):
            return input_values.sum(1)

    task = TaskTrainer(quick, model=Loudness(1, 1), audio_processor=Wav2Vec2FeatureExtractor(padding_value=10.0))
    rows = [{"input_values": [1.0, 2.0]}, {"input_values": [4.0]}]
    assert task.predict(input_data=rows)["predictions"].tolist() == [3, 14]


def test_text_generation_learns_its_text(saved, quick):
    Path("one.csv").write_text("Body\n" + "abc def\n" * 8)
    settings = quick | {"max_steps": 25, "learning_rate": 0.03, "save_strategy": "no"}
    task = TaskTrainer(settings, "text_generation", saved["lm"], train_dataset="one.csv", eval_dataset="one.csv")
    before = task.evaluate()["eval_loss"]
    task.train()
    assert task.evaluate()["eval_loss"] < before / 4
    assert task.predict(input_data="abc") == {"predictions": [" def"]}
    assert task.predict(input_data="abc", max_length=5) == {"predictions": [" d"]}
    assert reloaded("text_generation", input_data=["abc", "abc d"], max_new_tokens=2) == {"predictions": [" d", "ef"]}


def test_text_generation_with_a_text_loss_uses_its_trainer(saved, quick, texts):
    def length(prompts, samples):
        return [len(sample) for sample in samples]

    task = TaskTrainer(
        quick, "text_generation", saved["lm"], train_dataset=texts, text_loss=length, max_sample_length=3
    )
    task.train()
    assert type(task.trainer) is trainersmith.TextLossTrainer
    assert 0 < task.trainer.state.log_history[0]["text_loss"] <= 3


def test_text2text_learns_its_pairs(saved, quick):
    Path("pairs.tsv").write_text("Question\tAnswer\n" + "aaa\txy\nbbb\tz\n" * 4)
    settings = quick | {"max_steps": 40, "learning_rate": 0.03, "save_strategy": "no"}
    columns = {"prompt": "Question", "completion": "Answer"}
    TaskTrainer(settings, "text2text", saved["t5"], train_dataset="pairs.tsv", columns=columns).train()
    assert reloaded("text2text", input_data=["aaa", "bbb"]) == {"predictions": ["xy", "z"]}


def test_text_classification_predicts_the_files_own_labels(saved, quick, reviews):
    settings = quick | {"max_steps": 30, "learning_rate": 0.01, "save_strategy": "no", "metrics": ["accuracy", "f1"]}
    task = TaskTrainer(settings, "text_classification", saved["bert"], train_dataset=reviews)
    task.train()
    metrics = task.evaluate(reviews)
    assert metrics["eval_accuracy"] == metrics["eval_f1"] == 1
    result = reloaded("text_classification", input_data=["good good", "bad bad", "bad " * 100], batch_size=1)
    assert result["predictions"][:2] == ["liked", "disliked"]

    model = AutoModelForSequenceClassification.from_pretrained("run")
    expected = model(**tiny.tokenizer()("good good", return_tensors="pt")).logits.softmax(-1).max()
    assert result["scores"][0] == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        ([1, 5, 10], ["1", "5", "10"]),
        ([-1, 1, 1], ["-1", "1"]),
        ([" b", "a ", "b"], ["a", "b"]),
        ([0.5, 1, 2], ["value"]),
    ],
)
def test_classes_come_from_the_labels(saved, quick, labels, names):
    rows = [{"text": "a", "label": label} for label in labels]
    task = TaskTrainer(quick, "text_classification", saved["bert"], train_dataset=rows)
    assert list(task.trainer.model.config.id2label.values()) == names
    ids = task.trainer.data_collator(rows)["labels"].tolist()
    assert ids == (labels if names == ["value"] else [names.index(str(label).strip()) for label in labels])


def test_classes_come_from_every_training_set_that_names_some(saved, quick):
    given = {"bare": [None], "old": "yx", "new": "z", "ids": [2, 0]}
    sets = {name: [{"text": "a", "label": label} for label in labels] for name, labels in given.items()}
    loss = {"bare": lambda outputs, batch: outputs.logits.square()}
    (task := TaskTrainer(quick, "text_classification", saved["bert"], train_dataset=sets, loss=loss)).train()
    assert task.trainer.model.config.id2label == {0: "x", 1: "y", 2: "z"}


@pytest.mark.parametrize(
    ("train", "held_out", "message"),
    [
        ("text,label\na,x\nb,y\n", "text,label\na,z\n", "'z' isn't one of the model's classes"),
        ("text,label\na,x\nb,\nc,y\n", None, "1 rows have no label, first row 1"),
        ("text,stars\na,1\nb,2\n", None, "columns: {label"),
        ("title,body,label\na,b,x\nc,d,y\n", None, "columns: {text"),
    ],
)
def test_faulty_labels_and_columns_are_named_before_training(saved, quick, train, held_out, message):
    Path("train.csv").write_text(train)
    Path("test.csv").write_text(held_out or train)
    task = TaskTrainer(quick, "text_classification", saved["bert"], train_dataset="train.csv", eval_dataset="test.csv")
    with pytest.raises(DataError, match=message):
        task.train()


def test_an_instance_with_the_wrong_head_is_refused(saved, quick, reviews):
    model = AutoModelForSequenceClassification.from_pretrained(saved["bert"], num_labels=1)
    with pytest.raises(ModelError, match="num_labels=2"):
        TaskTrainer(quick, "text_classification", model, train_dataset=reviews).train()
    assert model.config.num_labels == 1


def test_a_checkpoint_of_another_task_is_refused(saved, quick):
    with pytest.raises(CheckpointError, match="lacks"):
        TaskTrainer(quick, "text_classification").predict(saved["bert"], input_data="a")


def test_image_classification_takes_every_kind_of_image(saved, quick, pictures):
    settings = quick | {"max_steps": 30, "learning_rate": 0.03, "save_strategy": "no"}
    task = TaskTrainer(settings, "image_classification", saved["resnet"], train_dataset=pictures)
    task.train()
    Path("only/red").mkdir(parents=True)
    image = Image.open("pictures/red/0.png")
    image.save("only/red/0.png")
    # Alone in its folder, red has the id that blue has in training.
    assert task.evaluate("only")["eval_accuracy"] == 1
    array = np.array(image)
    tensor = torch.from_numpy(array).permute(2, 0, 1) / 255
    for data in (
        image,
        image.convert("RGBA"),
        array,
        tensor,
        tensor[None],
        "pictures/red/0.png",
        [Path("only/red/0.png")],
    ):
        assert task.predict(input_data=data)["predictions"] == ["red"]
    assert (
        reloaded("image_classification", input_data=pictures)["predictions"]
        == ["blue"] * 4 + ["green"] * 4 + ["red"] * 4
    )


@pytest.mark.parametrize(
    ("name", "loss"), [("plain", "BCE"), ("conv", None), ("vae", None), ("vq_vae", None), ("sparse", None)]
)
def test_each_autoencoder_takes_its_shape_from_the_images(quick, pictures, name, loss):
    task = TaskTrainer(quick, "autoencoder", model_name=name, train_dataset=pictures, loss=loss)
    task.train()
    image = Image.open("pictures/red/0.png")
    result = task.predict(input_data=image)
    target = np.array(image).transpose(2, 0, 1) / 255
    assert result["errors"] == pytest.approx([((result["predictions"][0] - target) ** 2).mean()], rel=1e-4)
    np.testing.assert_allclose(
        reloaded("autoencoder", input_data=np.array(image))["predictions"], result["predictions"], atol=1e-6
    )


@pytest.mark.parametrize("size", ["4", ["4", 4]])
def test_an_image_size_may_be_written_as_text(quick, pictures, size):
    task = TaskTrainer(quick, "autoencoder", train_dataset=pictures, image_size=size)
    assert list(task.trainer.model.config.input_shape) == [3, 4, 4]


def test_an_array_of_bytes_holds_images(quick):
    np.save("images.npy", np.full((4, 6, 6), 51, np.uint8))
    task = TaskTrainer(quick, "autoencoder", train_dataset="images.npy")
    torch.testing.assert_close(next(iter(task.trainer.get_train_dataloader()))["inputs"], torch.full((4, 1, 6, 6), 0.2))


def test_embeds_to_text_trains_the_encoder_alone(saved, quick):
    data = write_lines("vectors.jsonl", vector_rows())
    task = TaskTrainer(quick, "embeds_to_text", saved["lm"], train_dataset=data, prompt_encoder="MLPProjector")
    assert {name.split(".")[0] for name in tiny.trained_gradient(task.trainer)} == {"prompt_encoder"}

    settings = quick | {"max_steps": 25, "learning_rate": 0.02, "freeze_lm": False, "save_strategy": "no"}
    TaskTrainer(settings, "embeds_to_text", saved["lm"], train_dataset=data).train()
    assert reloaded("embeds_to_text", input_data=np.array([[0, 1, 0.5], [1, 0, 0.5]])) == {"predictions": ["a", "b"]}


@pytest.fixture
def grpo(quick, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "my_rewards", raising=False)
    source = "def early(completions, last, **columns):\n    return [float('a' <= c[:1] <= last) for c in completions]\n"
    Path("my_rewards.py").write_text(source)
    settings = {"max_completion_length": 1, "learning_rate": 0.03, "per_device_train_batch_size": 32}
    return quick | settings | {"reward_funcs": {"my_rewards:early": {"last": "m"}}, "save_strategy": "no"}


def test_grpo_raises_the_reward_that_the_config_names(saved, grpo, texts):
    task = TaskTrainer(grpo, "grpo", saved["lm"], train_dataset=texts, eval_dataset=texts, max_steps=10)
    before = task.evaluate()["eval_reward"]
    task.train()
    assert type(task.trainer) is trainersmith.CustomGRPOTrainer
    result = task.predict(input_data="row 1 of text", max_new_tokens=1)
    assert "a" <= result["predictions"][0] <= "m"
    assert task.evaluate()["eval_reward"] > before + 0.3
    assert reloaded("grpo", input_data="row 1 of text", max_new_tokens=1) == result
    Path("few.txt").write_text("row 1 of text")
    assert TaskTrainer(grpo, "grpo").evaluate("few.txt", "run")["eval_reward"] > before + 0.3


def test_grpo_goes_on_from_embeds_to_text(saved, quick, grpo):
    data = write_lines("vectors.jsonl", vector_rows())
    first = TaskTrainer(quick, "embeds_to_text", saved["lm"], train_dataset=data)
    first.train()
    start = first.trainer.model.prompt_encoder.projection.weight
    task = TaskTrainer(grpo, "grpo", train_dataset=data, output_dir="second", max_steps=1, learning_rate=1e-3)
    task.finetune("run")
    assert type(task.trainer) is trainersmith.EmbedsGRPOTrainer
    assert 0 < (task.trainer.model.prompt_encoder.projection.weight - start).abs().max() < 1.1e-3
    assert len(task.predict(input_data=data, max_new_tokens=1)["predictions"]) == 8


def test_grpo_without_a_reward_says_so(saved, quick, texts):
    with pytest.raises(SettingError, match="reward_funcs"):
        TaskTrainer(quick, "grpo", saved["lm"], train_dataset=texts).train()


@pytest.mark.parametrize("method", ["lora", "prompt_tuning", "prefix_tuning", "p_tuning"])
def test_an_adapter_trains_alone_reloads_and_resumes_exactly(saved, quick, texts, method):
    settings = quick | {"pet_method": method, "learning_rate": 0.1, "train_dataset": texts, "eval_dataset": texts}
    settings |= {"save_strategy": "steps", "save_steps": 1}
    task = TaskTrainer(settings, "text_generation", saved["lm"])
    before = task.trainer.evaluate()["eval_loss"]
    task.train()
    resumed = TaskTrainer(settings, "text_generation", saved["lm"], output_dir="second", save_strategy="no")
    resumed.train(resume_from_checkpoint="run/checkpoint-1")
    torch.testing.assert_close(resumed.trainer.model.state_dict(), task.trainer.model.state_dict())

    after = task.evaluate()["eval_loss"]
    assert after != pytest.approx(before, rel=1e-4)
    head = AutoModelForCausalLM.from_pretrained(saved["lm"]).lm_head.weight
    assert torch.equal(task.trainer.model.get_base_model().lm_head.weight, head)
    assert TaskTrainer(quick, "text_generation").evaluate(texts, True)["eval_loss"] == pytest.approx(after, rel=1e-5)
    assert task.evaluate(eval_checkpoint=True)["eval_loss"] == pytest.approx(after, rel=1e-5)
    assert reloaded("text_generation", input_data="row", max_new_tokens=3) == task.predict(
        input_data="row", max_new_tokens=3
    )


@pytest.mark.parametrize(("task", "model"), [("text_classification", "bert"), ("image_classification", "resnet")])
def test_a_classifiers_adapter_keeps_its_head_and_classes(saved, quick, reviews, pictures, task, model):
    data = reviews if model == "bert" else pictures
    first = TaskTrainer(quick, task, saved[model], train_dataset=data, pet_method="lora", learning_rate=0.05)
    first.train()
    expected, result = first.predict(input_data=data), reloaded(task, input_data=data)
    assert result["predictions"] == expected["predictions"]
    assert result["scores"] == pytest.approx(expected["scores"], abs=1e-5)


@pytest.mark.parametrize("task", ["text_classification", "autoencoder", "embeds_to_text"])
def test_a_task_resumes_exactly_from_its_checkpoint_alone(saved, quick, reviews, pictures, task):
    model, data = {
        "text_classification": (saved["bert"], reviews),
        "autoencoder": ("vae", pictures),
        "embeds_to_text": (saved["lm"], vector_rows()),
    }[task]
    settings = quick | {"task": task, "train_dataset": data, "save_strategy": "steps", "save_steps": 1}
    whole = TaskTrainer(settings, model=model)
    whole.train()
    resumed = TaskTrainer(settings, output_dir="second")
    resumed.train(resume_from_checkpoint="run/checkpoint-1")
    torch.testing.assert_close(resumed.trainer.model.state_dict(), whole.trainer.model.state_dict(), rtol=0, atol=0)


def test_a_config_trains_on_several_files_with_a_loss_for_each(saved, quick):
    Path("job").mkdir()
    Path("job/keep.txt").write_text("abc def\n" * 8)
    Path("job/forget.txt").write_text("uvw xyz\n" * 3)
    sets = "{keep: keep.txt, forget: forget.txt}"
    lines = f"train_dataset: {sets}", f"eval_dataset: {sets}", "loss: {keep: NLL, forget: {NLL: {weight: -0.5}}}"
    Path("job/config.yaml").write_text("\n".join(lines))
    task = TaskTrainer(
        "job/config.yaml", "text_generation", saved["lm"], **quick | {"max_steps": 4, "learning_rate": 0.01}
    )
    before = task.evaluate()
    task.train()
    after = task.evaluate()
    assert after["eval_keep_nll_loss"] < before["eval_keep_nll_loss"]
    assert after["eval_forget_nll_loss"] > before["eval_forget_nll_loss"]
    assert after["eval_forget_loss"] == pytest.approx(-0.5 * after["eval_forget_nll_loss"])
