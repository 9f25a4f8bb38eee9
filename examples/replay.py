"""Fine-tune distilgpt2 on Python's docstrings, with and without replay of text that it wrote beforehand."""

from docstrings import load_docstrings
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

from trainersmith import CausalLMArguments, CausalLMTrainer

NAME = "distilbert/distilgpt2"
tokenizer = AutoTokenizer.from_pretrained(NAME)
docstrings = [" ".join(text.split()) for text in load_docstrings()]
args = CausalLMArguments(
    "outputs/replay", max_steps=15, learning_rate=2e-4, max_length=20, save_strategy="no", per_device_eval_batch_size=48
)


def trainer_on(sets):
    return CausalLMTrainer(AutoModelForCausalLM.from_pretrained(NAME), args, None, sets, processing_class=tokenizer)


# The data that the model was trained on isn't at hand, so its own samples stand for it.
set_seed(0)
start = trainer_on(None)
old = ["The" + text for text in start.generate(["The"] * 144, do_sample=True, max_new_tokens=19)]
held_out = {"docstrings": docstrings[:48], "old": old[:48]}
runs = {"Before": start, "Without replay": trainer_on(docstrings[48:])}
runs["With replay"] = trainer_on({"docstrings": docstrings[48:], "old": old[48:]})

for name, trainer in runs.items():
    if trainer is not start:
        trainer.train()
    figures = trainer.evaluate(held_out)
    print(
        f"{name}: NLL {figures['eval_docstrings_loss']:.2f} on docstrings, {figures['eval_old_loss']:.2f} on old text"
    )
