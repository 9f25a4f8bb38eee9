"""Bring distilgpt2 closer to GPT-2 on its own continuations of Python's docstrings."""

from docstrings import load_docstrings
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainersmith import CustomGRPOConfig, CustomGRPOTrainer, losses

prompts = list(dict.fromkeys(" ".join(text.split()[:6]) for text in load_docstrings()))
teacher = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")

trainer = CustomGRPOTrainer(
    model=AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"),
    loss=losses.Distillation(teacher, divergence="reverse_kl"),
    args=CustomGRPOConfig(
        "outputs/distillation",
        max_steps=20,
        learning_rate=5e-5,
        num_generations=1,
        max_completion_length=12,
        per_device_eval_batch_size=32,
        activation_checkpointing=False,
        logging_steps=5,
        save_strategy="no",
    ),
    train_dataset=prompts[64:],
    eval_dataset=prompts[:64],
    processing_class=AutoTokenizer.from_pretrained("distilbert/distilgpt2"),
)

before = trainer.evaluate()["eval_loss"]
trainer.train()
after = trainer.evaluate()["eval_loss"]
print(f"KL from the teacher on held-out prompts: {before:.3f} nats a token before, {after:.3f} after")
