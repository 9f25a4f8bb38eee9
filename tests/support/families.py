"""Every causal family that can be built tiny, checked against its own rows one at a time. `make sweep` runs this."""

import contextlib
import logging
import sys
import warnings

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from trainersmith import EmbedsCollator
from trainersmith.core.sampling.tokens import generate_tokens
from trainersmith.core.scoring.scorer import Scorer
from trainersmith.models import PromptedLM

import tiny

ROWS = [[5, 6], [7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17], [18, 19, 20, 21, 22]]
NEW_TOKENS = 4
WAYS = ("bare", "in a wrapper", "as embeddings")
MOST_PARAMETERS = 3_000_000
SIZES = {
    tiny.VOCAB: "vocab_size vocab_size_per_layer_input",
    32: "hidden_size d_model n_embd emb_dim embedding_size word_embed_proj_dim embed_dim lru_width "
    "attention_hidden_size intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_inner dff dim_ff "
    "ffn_hidden_size intermediate_size_mlp moe_intermediate_size shared_expert_intermediate_size "
    "shared_intermediate_size expert_ffn_hidden_size dense_intermediate_size",
    16: "head_dim dim_head d_head kv_lora_rank q_lora_rank v_head_dim kv_channels global_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input state_size mamba_d_state chunk_size "
    "mamba_chunk_size linear_key_head_dim linear_value_head_dim",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads",
    2: "num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers num_decoder_layers depth "
    "num_encoder_layers num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads num_key_value_heads "
    "num_experts_per_tok moe_topk moe_k linear_num_key_heads linear_num_value_heads",
    1: "n_group topk_group n_groups first_k_dense_replace",
    96: "max_position_embeddings n_positions",
}
# What the common sizes don't fit.
SETTINGS = {
    "bamba": {"attn_layer_indices": [1], "mamba_d_head": 16},
    "codegen": {"n_head": 4, "rotary_dim": 4},
    "deepseek_v4": {
        "o_groups": 2,
        "o_lora_rank": 8,
        "index_n_heads": 2,
        "index_head_dim": 16,
        "num_key_value_heads": 1,
    },
    "falcon_h1": {"embedding_multiplier": 3.0},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 32, "activation_sparsity_pattern": [0.0, 0.0]},
    "qwen4_exp_text": {"ple_layer_ids": [1], "ple_embed_dim": 16, "ngram_vocab_size_base": 50, "hc_lowrank": 8}
    | {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 32}
    | {"indexer_compress_ratio": 2, "split_ngram_parts": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "mamba2": {"num_heads": 4},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "dots1": {"n_shared_experts": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "zaya": {"num_experts_per_tok": 1},
    "xmod": {"default_language": "en_XX"},
}


def tiny_config(default):
    family, defaults = default.model_type, default.to_dict()
    parts = {name: getattr(default, name, None) for name in default.sub_configs}
    settings = {name: size for size, names in SIZES.items() for name in names.split() if name in defaults}
    settings = {name: size for name, size in settings.items() if not isinstance(defaults[name], list)}
    settings |= {name: 0.0 for name, value in defaults.items() if "drop" in name and type(value) is float}
    settings |= {name: 0.3 for name in ("initializer_range", "init_std") if name in defaults}
    settings |= {"pad_token_id": tiny.PAD, "bos_token_id": 2, "eos_token_id": tiny.EOS}
    settings |= {name: True for name in ("is_decoder", "scale_embedding") if name in defaults}
    if "qk_rope_head_dim" in settings:
        settings.pop("head_dim", None)
    if kinds := defaults.get("layer_types"):
        settings["layer_types"] = (list(dict.fromkeys(kinds)) * 2)[:2]
    settings |= {name: tiny_config(part) for name, part in parts.items() if name.endswith("_config") and part}
    settings |= SETTINGS.get(family, {})
    try:
        return type(default)(**settings)
    except AttributeError:  # some families derive their layer types
        return type(default)(**{name: settings[name] for name in settings.keys() - {"layer_types"}})


def build(family):
    config = tiny_config(AutoConfig.for_model(family))
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError("It isn't tiny.")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).float().eval()
    try:
        model(input_ids=torch.tensor(ROWS[-1:]))
    except (ValueError, RuntimeError):  # its own cache doesn't work at these sizes
        model.config.use_cache = False
    return model


class Wrapped(nn.Module):
    def __init__(self, lm):
        super().__init__()
        self.lm = lm

    def forward(self, input_ids, attention_mask):
        return self.lm(input_ids=input_ids, attention_mask=attention_mask).logits


def logits_alone(model, row):
    ids = torch.tensor([row])
    return model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0]


def gradient(loss, model):
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, trainable, materialize_grads=True)])


def row_by_row(model):
    """The gradient of the NLL, and the greedy tokens with their log-probabilities."""
    nll = sum(F.cross_entropy(logits_alone(model, row)[:-1], torch.tensor(row[1:]), reduction="sum") for row in ROWS)
    tokens, log_probs = [[] for _ in ROWS], [[] for _ in ROWS]
    for row, ids, values in zip(ROWS, tokens, log_probs, strict=True):
        for _ in range(NEW_TOKENS):
            best = logits_alone(model, row + ids)[-1].log_softmax(0).max(0)
            ids.append(best.indices.item()), values.append(best.values.item())
    return gradient(nll, model), tokens, torch.tensor(log_probs)


def check(model, expected, way):
    """What differs from the rows alone, and the fast paths that were on. `way` is one of `WAYS`."""
    module, scorer, faults = Wrapped(model) if way == "in a wrapper" else model, Scorer(), []
    ids = torch.tensor([[tiny.PAD] * (11 - len(row)) + row for row in ROWS])

    def inputs():
        mask = (ids != tiny.PAD).long()
        if way != "as embeddings":
            return {"input_ids": ids, "attention_mask": mask}
        batch = EmbedsCollator(tiny.tokenizer())([{}] * len(ROWS)) | {"prompt_ids": ids, "prompt_mask": mask}
        return dict(zip(("inputs_embeds", "attention_mask"), PromptedLM(model).embed_prompt(batch), strict=True))

    for _ in range(2):  # the second call goes by what the first one found
        actual = gradient(-scorer(module, inputs(), ids).log_probs.sum(), model)
        faults += ["gradient"] * (not (actual - expected[0]).norm() <= 1e-3 * expected[0].norm())
    config = GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=tiny.PAD)
    model.generation_config = GenerationConfig()
    completions = generate_tokens(module, inputs(), config, paths=scorer.paths)
    close = completions.log_probs is None or torch.allclose(torch.tensor(completions.log_probs), expected[2], atol=1e-3)
    faults += ["generation"] * (completions.ids != expected[1] or not close)
    return sorted(set(faults)), {name for name, status in scorer.paths.report.statuses.items() if status}


def main(families):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    logging.getLogger("trainersmith").setLevel(logging.ERROR)
    results, unbuilt = {}, []
    for family in families or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        expected = None
        with contextlib.suppress(Exception):
            expected = row_by_row(model := build(family))
        if expected is None or not expected[0].isfinite().all():
            unbuilt.append(family)
            continue
        for way in WAYS:
            try:
                results[family, way] = check(model, expected, way)
            except Exception as error:
                results[family, way] = [f"{type(error).__name__}: {error}"[:120]], set()
        print(family, *(f"| {faults or 'exact'} {sorted(on)}" for faults, on in (results[family, w] for w in WAYS)))
    print(f"\nNot built: {', '.join(unbuilt)}")
    for way in WAYS:
        own = {family: result for (family, kind), result in results.items() if kind == way}
        wrong = [f"{family} ({', '.join(faults)})" for family, (faults, _) in own.items() if faults]
        print(f"\n{way.capitalize()}: {len(own) - len(wrong)} of {len(own)} are exact.")
        print(f"Not exact: {', '.join(wrong)}")
        for name in ("packing", "light_head", "cached_decoding"):
            print(f"{name}: {sum(name in on for _, on in own.values())}")


if __name__ == "__main__":
    main(sys.argv[1:])
