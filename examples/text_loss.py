"""Make distilgpt2 write text that a character n-gram model of Python's docstrings finds likely."""

import math
from collections import Counter

from docstrings import load_docstrings
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainersmith import TextLossArguments, TextLossTrainer

ORDER = 5
docstrings = [" ".join(text.split()) for text in load_docstrings()]
held_out, training = docstrings[:32], docstrings[32:]
corpus = " ".join(training)
counts = Counter(corpus[start : start + size] for size in range(ORDER + 1) for start in range(len(corpus) - size))


def probability(context, character):
    """Each n-gram estimate is smoothed by that of the next shorter context."""
    shorter = probability(context[1:], character) if context else 1 / 256
    return (counts[context + character] + shorter) / (counts[context] + 1)


def ngram_loss(prompts, samples):
    """Bits per character. An empty sample gets the worst of scores, or ending at once would be the best policy."""
    losses = []
    for prompt, sample in zip(prompts, samples, strict=True):
        text = prompt + sample
        places = range(len(prompt), len(text))
        bits = [-math.log2(probability(text[max(0, i - ORDER + 1) : i], text[i])) for i in places]
        losses.append(sum(bits) / len(bits) if bits else 8.0)
    return losses


trainer = TextLossTrainer(
    model=AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"),
    text_loss=ngram_loss,
    args=TextLossArguments(
        "outputs/text_loss",
        max_steps=30,
        learning_rate=5e-5,
        max_length=16,
        prompt_length=6,
        max_sample_length=8,
        # The NLL alone would also move the model towards docstrings. Without it, the whole fall is the text loss's.
        nll_weight=0.0,
        logging_steps=5,
        save_strategy="no",
    ),
    train_dataset=training,
    eval_dataset=held_out,
    processing_class=AutoTokenizer.from_pretrained("distilbert/distilgpt2"),
)

before = trainer.evaluate()
trainer.train()
after = trainer.evaluate()

print(
    f"Held-out n-gram loss: {before['eval_text_loss']:.2f} bits a character before, {after['eval_text_loss']:.2f} after"
)
print(f"Held-out NLL: {before['eval_nll_loss']:.2f} before, {after['eval_nll_loss']:.2f} after")
print("Return a list of" + trainer.generate(["Return a list of"], max_new_tokens=8)[0])
