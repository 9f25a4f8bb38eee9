"""Restore capitals and punctuation with a frozen RoBERTa and a small decoder that writes one tag for each token."""

import re

import torch
from docstrings import load_docstrings
from torch import nn
from transformers import AutoModel, AutoTokenizer, set_seed

from trainersmith import EncoderDecoderArguments, EncoderDecoderTrainer

# A tag says whether its token starts with a capital, and which mark follows it.
TAGS = ["<start>", "<end>", "a", "A", "a,", "A,", "a.", "A."]
START, END, PLAIN = 0, 1, 2
WORDS = 24


class Tagger(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.encoder = AutoModel.from_pretrained("FacebookAI/roberta-base", add_pooling_layer=False)
        self.encoder.requires_grad_(False)
        self.projection = nn.Sequential(nn.Linear(self.encoder.config.hidden_size, width), nn.LayerNorm(width))
        self.embedding = nn.Embedding(len(TAGS), width)
        nn.init.normal_(self.embedding.weight, std=width**-0.5)
        self.decoder = nn.TransformerDecoderLayer(width, nhead=4, dim_feedforward=2 * width, batch_first=True)
        self.output = nn.Linear(width, len(TAGS))
        self.output.weight = self.embedding.weight

    def get_encoder(self):
        return self.encoder

    def forward(self, input_ids, attention_mask, decoder_input_ids, encoder_outputs=None):
        if encoder_outputs is None:
            encoder_outputs = self.encoder(input_ids=input_ids, attention_mask=attention_mask)
        memory = self.projection(encoder_outputs.last_hidden_state)
        # Tag t belongs to the token after t, since RoBERTa's first is <s>. Past the end, it sees </s>.
        steps = torch.arange(decoder_input_ids.shape[1], device=memory.device)
        aligned = torch.minimum(steps + 1, attention_mask.sum(dim=1, keepdim=True) - 1)
        hidden = self.embedding(decoder_input_ids) + memory.take_along_dim(aligned[..., None], dim=1)
        future = steps[:, None] < steps
        return self.output(self.decoder(hidden, memory, tgt_mask=future, memory_key_padding_mask=attention_mask == 0))


def tagged_rows(tokenizer):
    """Docstrings in lower case without punctuation, with the tags that restore them."""
    for docstring in load_docstrings():
        words = re.findall(r"([A-Za-z]+)\W*?([,.]?)(?:\s|$)", docstring)[:WORDS]
        ids, labels = [], []
        for word, mark in words:
            pieces = tokenizer(f" {word.lower()}", add_special_tokens=False)["input_ids"]
            tags = ["A" if word[0].isupper() else "a"] + ["a"] * (len(pieces) - 1)
            ids += pieces
            labels += map(TAGS.index, [*tags[:-1], tags[-1] + mark])
        yield {"input_ids": [tokenizer.bos_token_id, *ids, tokenizer.eos_token_id], "labels": [*labels, END]}


def restore(tokenizer, ids, tags):
    pieces = [(tokenizer.decode(token), TAGS[max(tag, PLAIN)]) for token, tag in zip(ids[1:-1], tags, strict=False)]
    return "".join((piece.title() if tag[0] == "A" else piece) + tag[1:] for piece, tag in pieces).strip()


def compute_metrics(prediction):
    """F1 of the generated tags, leaving out the plain one, which is most of them."""
    labels = prediction.label_ids
    tags = prediction.predictions[:, : labels.shape[1]]
    found, wanted = (tags > PLAIN) & (labels >= 0), labels > PLAIN
    return {"f1": 2 * (wanted & (tags == labels)).sum() / (found.sum() + wanted.sum())}


def build(training_rows=640, **settings):
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained("FacebookAI/roberta-base")
    rows = list(tagged_rows(tokenizer))
    defaults = {
        "output_dir": "outputs/encoder_decoder",
        "decoder_start_token_id": START,
        "decoder_eos_token_id": END,
        "encoder_cache_gb": 1.0,
        "predict_with_generate": True,
        "num_train_epochs": 8,
        "per_device_train_batch_size": 16,
        "per_device_eval_batch_size": 32,
        "learning_rate": 2e-3,
        "logging_strategy": "epoch",
        "save_strategy": "no",
    }
    return EncoderDecoderTrainer(
        model=Tagger(),
        args=EncoderDecoderArguments(**defaults | settings),
        train_dataset=rows[64 : 64 + training_rows],
        eval_dataset=rows[:64],
        processing_class=tokenizer,
        compute_metrics=compute_metrics,
    )


if __name__ == "__main__":
    trainer = build()
    before = trainer.evaluate()
    trainer.train()
    after = trainer.evaluate()

    for name in ("loss", "f1"):
        print(f"Held-out {name}: {before[f'eval_{name}']:.2f} before, {after[f'eval_{name}']:.2f} after")
    for row, tags in zip(trainer.eval_dataset, trainer.generate(trainer.eval_dataset[:3]), strict=False):
        print(restore(trainer.processing_class, row["input_ids"], map(int, tags.split())))
