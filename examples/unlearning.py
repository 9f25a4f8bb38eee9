"""Make distilgpt2 forget a few proverbs with NPO, while a second set holds the rest of its English in place."""

import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

from trainersmith import CausalLMArguments, CausalLMTrainer, Term

NAME, BETA = "distilbert/distilgpt2", 0.1
model, reference = (AutoModelForCausalLM.from_pretrained(NAME) for _ in range(2))
tokenizer = AutoTokenizer.from_pretrained(NAME)
forget = [
    "Actions speak louder than words.",
    "A picture is worth a thousand words.",
    "The grass is always greener on the other side.",
    "Where there is smoke, there is fire.",
]


def npo(outputs, batch):
    gain = (outputs.log_probs - outputs.under(reference).log_probs).sum(1)
    return {"npo": Term(2 / BETA * F.softplus(BETA * gain), weight=0.1), "nll": Term(-outputs.log_probs, "token", 0)}


args = CausalLMArguments(
    "outputs/unlearning",
    max_steps=10,
    dataset_batch_sizes={"forget": 4},
    per_device_eval_batch_size=48,
    save_strategy="no",
)
set_seed(0)
writer = CausalLMTrainer(reference, args, processing_class=tokenizer)
keep = ["The" + text for text in writer.generate(["The"] * 96, do_sample=True, max_new_tokens=16)]
sets, held_out = {"keep": keep[48:], "forget": forget}, {"keep": keep[:48], "forget": forget}
trainer = CausalLMTrainer(model, args, None, sets, held_out, tokenizer, loss={"forget": npo})

before = trainer.evaluate()
trainer.train()
after = trainer.evaluate()
for name in held_out:
    print(f"NLL on {name}: {before[f'eval_{name}_nll_loss']:.2f} before, {after[f'eval_{name}_nll_loss']:.2f} after")
