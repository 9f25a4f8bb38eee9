"""Fine-tune distilgpt2 on the standard library's docstrings, with a loss of your own."""

from docstrings import load_docstrings
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainersmith import CausalLMArguments, CausalLMTrainer, Term


class FocalTrainer(CausalLMTrainer):
    def loss_terms(self, outputs, batch):
        focus = (1 - outputs.log_probs.exp()) ** 2
        return {
            "focal": Term(-focus * outputs.log_probs, per="token"),
            "entropy": Term(-outputs.entropy, per="token", weight=0.01),
        }


docstrings = load_docstrings()
trainer = FocalTrainer(
    model=AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"),
    args=CausalLMArguments(
        "outputs/custom_loss",
        num_train_epochs=1,
        learning_rate=2e-4,
        logging_steps=4,
        save_strategy="no",
        max_length=64,
    ),
    train_dataset=docstrings[32:160],
    eval_dataset=docstrings[:32],
    processing_class=AutoTokenizer.from_pretrained("distilbert/distilgpt2"),
)

before = trainer.evaluate()
trainer.train()
after = trainer.evaluate()

for name in ("focal_loss", "perplexity", "token_accuracy"):
    print(f"Held-out {name}: {before[f'eval_{name}']:.3f} before, {after[f'eval_{name}']:.3f} after")
print("Return the" + trainer.generate(["Return the"], max_new_tokens=16)[0])
