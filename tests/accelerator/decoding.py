"""Where a long generation waits for the device more often than a short one. As a script, on the simulated device."""

import json
from contextlib import nullcontext

import torch
from transformers import GenerationConfig

from trainersmith.core.fast.paths import FastPaths
from trainersmith.core.sampling.tokens import generate_tokens

import tiny
import wrappers

IDS = torch.tensor([[5, 6, 7, 8], [5, 6, 7, 8], [0, 0, 9, 10]])
MODELS = {
    "stock": tiny.lm,
    "embeds": lambda: tiny.lm("gpt2"),
    "builds its own mask": wrappers.FAST["soft prompt"],
}


def generated(name, model, tokens, fused, watching=nullcontext):
    ids = IDS.to(next(model.parameters()).device)
    prompts = {"inputs_embeds": model.get_input_embeddings()(ids).detach()} if name == "embeds" else {"input_ids": ids}
    inputs = prompts | {"attention_mask": (ids != 0).long()}
    config = GenerationConfig(max_new_tokens=tokens, min_new_tokens=tokens, do_sample=True, top_p=0.9, eos_token_id=1)
    with watching() as waits:
        generate_tokens(model, inputs, config, groups=[0, 0, 1], paths=FastPaths(fused=fused))
    return waits


def further_waits(name, device, watching, fused=True):
    """The waits that tokens 5 to 9 add. `watching()` gives a `Counter` of the lines that wait."""
    model = MODELS[name]().to(device)
    generated(name, model, 2, fused)  # The first call probes the model.
    return generated(name, model, 9, fused, watching) - generated(name, model, 4, fused, watching)


if __name__ == "__main__":
    from accelerator.simulated import DEVICE, waits

    found = {name: further_waits(name, DEVICE, waits) for name in MODELS}
    print(json.dumps(found | {"growing": further_waits("stock", DEVICE, waits, fused=False)}))
