from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForSeq2SeqLM,
    BertConfig,
    DataCollatorForSeq2Seq,
    EncoderDecoderConfig,
    PreTrainedTokenizerFast,
    RobertaConfig,
    RobertaModel,
    Seq2SeqTrainingArguments,
)

from trainersmith import EncoderDecoderArguments, EncoderDecoderTrainer
from trainersmith.core.sequences.encoder_cache import EncoderCache
from trainersmith.errors import DataError, ModelError, SettingError
from trainersmith.losses import Distillation, Focal

import tiny

TOKENIZER = tiny.tokenizer()
PAIRS = [("abc", "x y"), ("a", "y"), ("hello there", "z z x y"), ("de", "x"), ("fghij", "y y"), ("k l", "z")]
ROWS = [{"prompt": source, "completion": target} for source, target in PAIRS]
TAGS = ["<end>", "<start>", "x", "y", "z"]
TAG_IDS = {"decoder_start_token_id": 1, "decoder_eos_token_id": 0}
TAG_ROWS = [{"prompt": source, "labels": [*map(TAGS.index, target.split()), 0]} for source, target in PAIRS]


def stock(family="t5", seed=0):
    torch.manual_seed(seed)
    ids = {"pad_token_id": tiny.PAD, "eos_token_id": tiny.EOS, "decoder_start_token_id": 2}
    if family == "bert2bert":
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
        sizes |= {"vocab_size": tiny.VOCAB, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        halves = (BertConfig(**sizes, initializer_range=0.3) for _ in range(2))
        return AutoModelForSeq2SeqLM.from_config(EncoderDecoderConfig.from_encoder_decoder_configs(*halves, **ids))
    if family == "t5":
        sizes = {"d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
    else:
        sizes = {"dropout": 0.0, "init_std": 0.3, "max_position_embeddings": 32, "forced_eos_token_id": None}
        for side in ("encoder", "decoder"):
            sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
    return AutoModelForSeq2SeqLM.from_config(
        AutoConfig.for_model(family, vocab_size=tiny.VOCAB, d_model=16, **sizes, **ids)
    )


class Tagger(nn.Module):
    """A frozen RoBERTa with dropout, and a decoder with its own vocabulary, a tied output layer and no `generate`."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
        config = RobertaConfig(vocab_size=tiny.VOCAB, max_position_embeddings=20, pad_token_id=tiny.PAD, **sizes)
        self.encoder = RobertaModel(config).requires_grad_(False).eval()
        self.projection, self.embedding = nn.Linear(16, 8), nn.Embedding(len(TAGS), 8)
        self.layer = nn.TransformerDecoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        self.output = nn.Linear(8, len(TAGS), bias=False)
        self.output.weight = self.embedding.weight
        self.positions = nn.Parameter(3 * torch.randn(16, 8))

    def get_encoder(self):
        return self.encoder

    def forward(self, input_ids, attention_mask, decoder_input_ids, encoder_outputs=None):
        if encoder_outputs is None:
            encoder_outputs = self.encoder(input_ids=input_ids, attention_mask=attention_mask)
        memory = self.projection(encoder_outputs.last_hidden_state + encoder_outputs.pooler_output[:, None])
        length = decoder_input_ids.shape[1]
        hidden = self.embedding(decoder_input_ids) + self.positions[:length]
        future = torch.ones(length, length, dtype=torch.bool).triu(1)
        return self.output(self.layer(hidden, memory, tgt_mask=future, memory_key_padding_mask=attention_mask == 0))


def tag_tokenizer():
    backend = Tokenizer(models.WordLevel({tag: index for index, tag in enumerate(TAGS)}))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<start>", eos_token="<end>")


def logits_by_hand(model, source, decoder_ids):
    ids = torch.tensor([TOKENIZER(source)["input_ids"]])
    output = model(input_ids=ids, attention_mask=torch.ones_like(ids), decoder_input_ids=torch.tensor([decoder_ids]))
    return getattr(output, "logits", output)[0]


def scored_by_hand(model):
    """The logits and the labels of all rows, each run alone."""
    is_tagger = isinstance(model, Tagger)
    targets = (
        [row["labels"] for row in TAG_ROWS] if is_tagger else [TOKENIZER(t + "<eos>")["input_ids"] for _, t in PAIRS]
    )
    start = 1 if is_tagger else 2
    logits = [
        logits_by_hand(model, source, [start, *ids[:-1]]) for (source, _), ids in zip(PAIRS, targets, strict=True)
    ]
    return torch.cat(logits), torch.tensor([token for ids in targets for token in ids])


def nll_by_hand(model):
    return F.cross_entropy(*scored_by_hand(model))


def greedy_by_hand(model, source, start, eos, limit=4):
    tokens = [start]
    while len(tokens) <= limit and eos not in tokens[1:]:
        tokens.append(int(logits_by_hand(model.eval(), source, tokens)[-1].argmax()))
    return [token for token in tokens[1:] if token != eos]


def trainer_for(model, data=ROWS, settings=None, args_class=EncoderDecoderArguments, **kwargs):
    args = tiny.arguments(args_class, **(settings or {}))
    return EncoderDecoderTrainer(
        model, args, train_dataset=data, eval_dataset=data, processing_class=TOKENIZER, **kwargs
    )


@pytest.mark.parametrize("family", ["t5", "bart", "bert2bert"])
@pytest.mark.parametrize("settings", [{}, {"rows": 2, "accumulation": 3, "fast_path": False}])
def test_a_step_is_the_gradient_of_the_rows_taken_alone(family, settings):
    model = stock(family)
    expected = tiny.gradient_of(nll_by_hand, model)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer_for(model, settings=settings)), expected)


@pytest.mark.parametrize("cache", [0.0, 1.0])
def test_a_custom_loss_trains_lora_in_the_decoder(cache):
    model = peft.get_peft_model(
        stock(), peft.LoraConfig(task_type="SEQ_2_SEQ_LM", target_modules=r"decoder.*\.q", init_lora_weights=False)
    )

    def focal(copy):
        nll = F.cross_entropy(*scored_by_hand(copy), reduction="none")
        return ((1 - (-nll).exp()) ** 2 * nll).mean()

    expected = tiny.gradient_of(focal, model)
    trainer = trainer_for(model, settings={"encoder_cache_gb": cache}, loss=Focal())
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)


def test_a_left_padding_stock_collator_changes_nothing():
    model, tokenizer = stock("bart"), tiny.tokenizer()
    stock_collator = DataCollatorForSeq2Seq(tokenizer)

    def collate(rows):
        sources = tokenizer.pad(
            [{"input_ids": row["input_ids"]} for row in rows], padding_side="left", return_tensors="pt"
        )
        return {**stock_collator(rows), **sources}

    data = [{"input_ids": tokenizer(s)["input_ids"], "labels": tokenizer(t + "<eos>")["input_ids"]} for s, t in PAIRS]
    expected = tiny.gradient_of(nll_by_hand, model)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer_for(model, data, data_collator=collate)), expected)


@pytest.mark.parametrize("with_tokenizer", [True, False])
def test_a_hand_built_module_trains_and_decodes_greedily(with_tokenizer):
    model = Tagger()
    if with_tokenizer:
        trainer = trainer_for(model, settings={"rows": 4, "accumulation": 2}, target_tokenizer=tag_tokenizer())
    else:
        trainer = trainer_for(model, TAG_ROWS, TAG_IDS)
    expected = tiny.gradient_of(nll_by_hand, model)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)
    tokens = [greedy_by_hand(model, source, 1, 0) for source, _ in PAIRS]
    texts = [" ".join([TAGS[t] for t in row if t > 1] if with_tokenizer else map(str, row)) for row in tokens]
    assert any(texts)
    assert trainer.generate([source for source, _ in PAIRS], max_new_tokens=4) == texts


@pytest.mark.parametrize("family", ["t5", "bart", "bert2bert"])
def test_evaluation_with_seq2seq_arguments_gives_the_loss_and_new_tokens(family):
    model, seen = stock(family), []

    def compute_metrics(prediction):
        seen.extend(TOKENIZER.batch_decode(prediction.predictions, skip_special_tokens=True))
        return {}

    settings = {"predict_with_generate": True, "generation_max_length": 4, "per_device_eval_batch_size": 4}
    trainer = trainer_for(model, ROWS, settings, Seq2SeqTrainingArguments, compute_metrics=compute_metrics)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(nll_by_hand(model).item(), rel=1e-5)
    expected = [greedy_by_hand(model, source, 2, tiny.EOS) for source, _ in PAIRS]
    assert seen == trainer.generate(ROWS) == TOKENIZER.batch_decode(expected, skip_special_tokens=True)


def test_tied_weights_and_the_target_tokenizer_are_saved_and_resume():
    settings = {"rows": 2, "max_steps": 4, "save_strategy": "steps", "save_steps": 2, "learning_rate": 0.1}
    settings["encoder_cache_gb"] = 1.0
    whole, resumed = (trainer_for(Tagger(), ROWS, settings, target_tokenizer=tag_tokenizer()) for _ in range(2))
    whole.train()
    resumed.train("out/checkpoint-2")
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())
    assert Path("out/checkpoint-4/target_tokenizer/tokenizer.json").exists()


def test_sources_are_cut_to_the_encoders_context():
    metrics = trainer_for(Tagger(), [*TAG_ROWS, {"prompt": "a" * 40, "labels": [0]}], TAG_IDS).evaluate()
    assert metrics["eval_truncated_rows"] == 1


def test_mistakes_in_the_set_up_are_named():
    with pytest.raises(SettingError, match="decoder_start_token_id"):
        trainer_for(Tagger(), TAG_ROWS).train()
    with pytest.raises(DataError, match=r"in 'labels'.*5 entries"):
        trainer_for(Tagger(), ROWS, TAG_IDS).train()
    with pytest.raises(DataError, match="no target"):
        trainer_for(stock(), [{"prompt": "a", "answer": "b"}]).train()
    with pytest.raises(ModelError, match="use CausalLMTrainer"):
        trainer_for(tiny.lm())
    with pytest.raises(SettingError, match=r"encoder's .* is trained"):
        trainer_for(stock(), settings={"encoder_cache_gb": 1.0})


def count_encoded_rows(model):
    """Counted below the encoder's own forward, which stays stock."""
    counts = []
    layer = next(module for module in model.get_encoder().modules() if isinstance(module, nn.Linear))
    layer.register_forward_hook(lambda module, args, output: counts.append(len(output)))
    return counts


def frozen_t5():
    model = stock()
    model.get_encoder().requires_grad_(False)
    return model


@pytest.mark.parametrize(("build", "data", "settings"), [(Tagger, TAG_ROWS, TAG_IDS), (frozen_t5, ROWS, {})])
def test_the_cache_encodes_each_row_once_and_gives_the_same_weights(build, data, settings):
    settings = settings | {"rows": 2, "max_steps": 9, "learning_rate": 0.1, "run_checks": False}
    results = {}
    for gigabytes in 0.0, 1e-6, 1.0:
        counts = count_encoded_rows(model := build())
        trainer = trainer_for(model, data, settings | {"encoder_cache_gb": gigabytes})
        trainer.train()
        results[gigabytes] = model.state_dict(), sum(counts)
        assert not gigabytes or 0 < trainer._ours.encoder_cache.used_bytes <= gigabytes * 1e9
    (plain, every_epoch), (partly, some), (cached, once) = results.values()
    assert (every_epoch, once) == (18, 6)
    assert once < some < every_epoch
    torch.testing.assert_close(cached, plain)
    torch.testing.assert_close(partly, plain)


def test_the_cache_forgets_when_the_encoders_weights_change():
    encoder, cache = Tagger().encoder, EncoderCache(10**6)
    ids, mask = torch.tensor([[3, 4, 0], [3, 4, 0], [5, 0, 0]]), torch.tensor([[1, 1, 0], [1, 1, 0], [1, 0, 0]])
    cache(encoder, ids, mask)
    encoder.load_state_dict({name: torch.randn_like(value) for name, value in encoder.state_dict().items()})
    expected = encoder(input_ids=ids, attention_mask=mask).last_hidden_state * mask[..., None]
    torch.testing.assert_close(cache(encoder, ids, mask).last_hidden_state, expected)


def test_an_encoder_that_is_unfrozen_later_trains():
    trainer = trainer_for(model := frozen_t5(), settings={"encoder_cache_gb": 1.0})
    trainer.evaluate()
    expected = tiny.gradient_of(nll_by_hand, model.requires_grad_(True))
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)


def test_a_teacher_runs_its_own_encoder():
    model, teacher = frozen_t5(), stock(seed=1)

    def divergence(copy):
        ours, theirs = (scored_by_hand(each)[0].log_softmax(1) for each in (copy, teacher))
        return F.kl_div(ours, theirs.detach(), log_target=True, reduction="batchmean")

    expected = tiny.gradient_of(divergence, model)
    trainer = trainer_for(model, settings={"encoder_cache_gb": 1.0}, loss=Distillation(teacher))
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)
