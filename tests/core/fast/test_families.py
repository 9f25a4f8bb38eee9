"""One family of each kind from `make sweep`."""

import pytest

import families

ALL = {"packing", "light_head", "cached_decoding"}
KINDS = {
    "qwen3": ALL,  # plain attention
    "qwen3_moe": ALL,  # a mixture of experts
    "gemma2": ALL - {"packing"},  # capped attention and logits
    "bloom": ALL - {"packing"},  # ALiBi
    "bart": ALL - {"packing"},  # a decoder that ignores left padding
    "jamba": ALL - {"packing"},  # attention beside state-space layers
    "mamba": ALL - {"packing"},  # no attention
    "rwkv": ALL - {"packing"},  # a state that isn't a cache, and no mask
    "openai-gpt": {"light_head"},  # no cache
}


@pytest.mark.parametrize("family", KINDS)
def test_a_family_gives_its_rows_own_gradient_and_tokens_bare_in_a_wrapper_and_as_embeddings(family):
    expected = families.row_by_row(model := families.build(family))
    for way in families.WAYS:
        assert families.check(model, expected, way) == ([], KINDS[family])


@pytest.mark.parametrize(("family", "warns"), [("prophetnet", True), ("cpmant", True), ("bloom", False)])
def test_a_model_whose_rows_depend_on_their_batch_draws_one_warning(family, warns, caplog):
    faults, _ = families.check(model := families.build(family), families.row_by_row(model), "in a wrapper")
    assert bool(faults) == warns == caplog.text.count("depends on the batch size")
