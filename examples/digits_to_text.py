"""Teach a frozen distilgpt2 to name a handwritten digit: a supervised warm start, then GRPO on `inputs_embeds`."""

from sklearn.datasets import load_digits
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

from trainersmith import CustomGRPOConfig, EmbedsArguments, EmbedsGRPOTrainer, EmbedsTrainer
from trainersmith.models import LinearProjector

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def names_the_digit(completions, name, **columns):
    return [float(completion.strip() == right) for completion, right in zip(completions, name, strict=True)]


set_seed(0)
digits = load_digits()
rows = [
    {"prompt_embeds": pixels / 16, "name": NAMES[digit]}
    for pixels, digit in zip(digits.data - digits.data.mean(axis=0), digits.target, strict=True)
]
held_out, training = rows[::9], [row for index, row in enumerate(rows) if index % 9]
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")

supervised = EmbedsTrainer(
    model=AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").requires_grad_(False),
    prompt_encoder=LinearProjector(64, 768),
    args=EmbedsArguments(
        "outputs/digits_to_text",
        max_steps=40,
        per_device_train_batch_size=32,
        per_device_eval_batch_size=100,
        learning_rate=5e-2,
        logging_steps=10,
        save_strategy="no",
    ),
    # Each name is one token. As ids it gets no EOS, which a frozen GPT-2 is slow to be steered into.
    train_dataset=[row | {"completion": tokenizer(f" {row['name']}")["input_ids"]} for row in training],
    processing_class=tokenizer,
)


def accuracy():
    answers = supervised.generate(held_out, max_new_tokens=1)
    return sum(names_the_digit(answers, [row["name"] for row in held_out])) / len(held_out)


untrained = accuracy()
supervised.train()
warm = accuracy()

grpo = EmbedsGRPOTrainer(
    model=supervised.model,
    reward_funcs=names_the_digit,
    args=CustomGRPOConfig(
        "outputs/digits_to_text",
        max_steps=60,
        per_device_train_batch_size=128,
        per_device_eval_batch_size=200,
        num_generations=8,
        num_generations_eval=4,
        max_completion_length=1,
        learning_rate=1e-2,
        activation_checkpointing=False,
        logging_steps=20,
        save_strategy="no",
    ),
    train_dataset=training,
    eval_dataset=held_out,
    processing_class=tokenizer,
)
before = grpo.evaluate()["eval_reward"]
grpo.train()
after = grpo.evaluate()["eval_reward"]
grpo.save_model()  # PromptedLM.from_pretrained("outputs/digits_to_text") loads it

print(
    f"Held-out greedy accuracy: {untrained:.2f} untrained, {warm:.2f} after the warm start, {accuracy():.2f} after GRPO"
)
print(f"Held-out reward of sampled answers: {before:.2f} before GRPO, {after:.2f} after")
