"""More families that see or hear, each with a layout of its own. Each function gives a model and its processor."""

import torch
import transformers as tf

import multimodal
import tiny

VISION = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 4, "initializer_range": 0.3}
SQUARE = {"height": 8, "width": 8}


def _tokenizer(*others, **named):
    tokenizer = multimodal.tokenizer_with([*named.values(), *others])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        **tokenizer.special_tokens_map,
        bos_token="<bos>",
        extra_special_tokens=named,
    )


def _text(family, processor, **overrides):
    return tiny.lm_config(
        family, **{"vocab_size": len(processor.tokenizer), "max_position_embeddings": 256} | overrides
    )


def _seeded(cls, config):
    torch.manual_seed(0)
    return cls(config)


def gemma3():
    """Marks image tokens in `token_type_ids`, and reads them in both directions."""
    tokenizer = _tokenizer(image_token="<image>", boi_token="<boi>", eoi_token="<eoi>")
    tokenizer.add_tokens(["\n\n", "\n\n\n"])
    template = multimodal.chat_template("\n\n<boi>")  # The processor adds line breaks, which merge with these.
    processor = tf.Gemma3Processor(tf.Gemma3ImageProcessorPil(size=SQUARE), tokenizer, template, image_seq_length=4)
    config = tf.Gemma3Config(
        text_config=_text("gemma3_text", processor),
        vision_config=VISION,
        mm_tokens_per_image=4,
        **{f"{name}_token_index": getattr(tokenizer, f"{name}_token_id") for name in ("image", "boi", "eoi")},
    )
    model = _seeded(tf.Gemma3ForConditionalGeneration, config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    return model, processor


def paligemma():
    """Has no chat template, and reads its whole prompt in both directions."""
    images = tf.SiglipImageProcessorPil(size=SQUARE)
    images.image_seq_length = 4
    processor = tf.PaliGemmaProcessor(images, _tokenizer(image_token="<image>"))
    config = tf.PaliGemmaConfig(
        text_config=_text("gemma", processor),
        vision_config=VISION,
        image_token_index=processor.image_token_id,
        projection_dim=16,
        hidden_size=16,
    )
    return _seeded(tf.PaliGemmaForConditionalGeneration, config), processor


def idefics3():
    """Takes `(rows, tiles, C, H, W)`, with a mask."""
    images = tf.Idefics3ImageProcessorPil(size={"longest_edge": 16}, max_image_size={"longest_edge": 8})
    tokenizer = _tokenizer("<fake_token_around_image>", "<global-img>", image_token="<image>")
    processor = tf.Idefics3Processor(images, tokenizer, 1, multimodal.chat_template("<image>"))
    config = tf.Idefics3Config(
        text_config=_text("llama", processor),
        vision_config=VISION,
        image_token_id=processor.image_token_id,
        pad_token_id=tiny.PAD,
    )
    return _seeded(tf.Idefics3ForConditionalGeneration, config), processor


def llava_next():
    """Takes `(images, tiles, C, H, W)`, with each image's size."""
    grids = [[8, 16], [16, 8], [16, 16]]
    processor = tf.LlavaNextProcessor(
        tf.LlavaNextImageProcessorPil(size={"shortest_edge": 8}, crop_size=SQUARE, image_grid_pinpoints=grids),
        _tokenizer(image_token="<image>"),
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=multimodal.chat_template("<image>"),
    )
    config = tf.LlavaNextConfig(
        text_config=_text("llama", processor),
        vision_config=tf.CLIPVisionConfig(**VISION),
        image_token_index=processor.image_token_id,
        image_grid_pinpoints=grids,
        vision_feature_layer=-1,
    )
    return _seeded(tf.LlavaNextForConditionalGeneration, config), processor


def _like_qwen2_vl(config_class, model_class, text, vision):
    source = multimodal.qwen2_vl().config
    kept = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    kept += ("num_key_value_heads", "initializer_range", "rope_parameters", "pad_token_id", "eos_token_id")
    vision |= {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32, "num_heads": 2}
    config = config_class(
        text_config={name: getattr(source.text_config, name) for name in kept} | text,
        vision_config=vision | {"patch_size": 4, "initializer_range": 0.3},
        **{name: value for name, value in vars(source).items() if name.endswith("_token_id")},
    )
    return _seeded(model_class, config), multimodal.qwen2_vl_processor()


def qwen2_5_vl():
    vision = {"window_size": 16, "fullatt_block_indexes": [1]}
    return _like_qwen2_vl(tf.Qwen2_5_VLConfig, tf.Qwen2_5_VLForConditionalGeneration, {"bos_token_id": None}, vision)


def qwen3_vl():
    """Adds the image's features to several layers."""
    vision = {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    return _like_qwen2_vl(tf.Qwen3VLConfig, tf.Qwen3VLForConditionalGeneration, {"head_dim": 16}, vision)


def qwen2_audio():
    """A decoder-only model that hears."""
    processor = tf.Qwen2AudioProcessor(
        multimodal.whisper_processor().feature_extractor,
        _tokenizer(audio_token="<audio>"),
        multimodal.chat_template(audio="<audio>"),
    )
    audio = {"num_mel_bins": 8, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16, "d_model": 16}
    config = tf.Qwen2AudioConfig(
        text_config=_text("qwen2", processor),
        audio_config=audio | {"max_source_positions": 10, "initializer_range": 0.3},
        audio_token_index=processor.audio_token_id,
    )
    return _seeded(tf.Qwen2AudioForConditionalGeneration, config), processor


def mllama():
    """Reads its images through cross-attention, with a mask that has an entry for each token."""
    tokenizer = _tokenizer("<|python_tag|>", image_token="<|image|>")
    images = tf.MllamaImageProcessorPil(size=SQUARE)
    processor = tf.MllamaProcessor(images, tokenizer, multimodal.chat_template("<|image|>"))
    sizes = {"hidden_size": 16, "intermediate_size": 16}
    text = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "cross_attention_layers": [1]}
    text |= {"vocab_size": len(tokenizer), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
    vision = {"num_hidden_layers": 1, "num_global_layers": 1, "attention_heads": 2, "image_size": 8, "patch_size": 4}
    vision |= {"vision_output_dim": 32, "intermediate_layers_indices": [0]}
    config = tf.MllamaConfig(
        text_config=sizes | text | {"initializer_range": 0.3},
        vision_config=sizes | vision,
        image_token_index=processor.image_token_id,
    )
    model = _seeded(tf.MllamaForConditionalGeneration, config)
    for name, parameter in model.named_parameters():
        if name.endswith("_gate"):
            torch.nn.init.ones_(parameter)  # They start closed.
    return model, processor
