"""Tiny models that see or hear, their real processors, and pictures and sounds for them. Nothing is downloaded.

Placeholders such as `<image>` are in the vocabulary, so a model with random weights sometimes samples them.
"""

import string

import numpy as np
import torch
import transformers
from PIL import Image

import tiny

RATE = 16000
_LLAVA_TOKENS = ["<image>"]
_QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
# In the order of the real vocabulary, from which Whisper's tokenizer and `generate` count.
_WHISPER_NAMES = "endoftext startoftranscript en zh de translate transcribe startofprev nospeech notimestamps"
_WHISPER_SPECIAL = [f"<|{name}|>" for name in _WHISPER_NAMES.split()]
WHISPER_IDS = {token: i for i, token in enumerate([*string.ascii_lowercase, *"Ġ.,?", *_WHISPER_SPECIAL])}


def picture(seed, size=(16, 16)):
    """Four patches of colour with noise, `size` being `(width, height)`. Qwen2-VL gets a token for each 8 × 8."""
    random = np.random.default_rng(seed)
    colours = Image.fromarray(random.integers(0, 200, (2, 2, 3), dtype=np.uint8)).resize(size, Image.NEAREST)
    return Image.fromarray(np.asarray(colours) + random.integers(0, 56, (size[1], size[0], 3), dtype=np.uint8))


def sound(seed, seconds=1.0):
    """Four tones in turn, as an audio column gives them. Whisper hears one second at most."""
    samples = round(seconds * RATE)
    pitches = np.random.default_rng(seed).uniform(100, 7000, 4)[np.arange(samples) * 4 // samples]
    return {"array": np.sin(2 * np.pi * pitches * np.arange(samples) / RATE).astype(np.float32), "sampling_rate": RATE}


def chat_template(image="", audio=""):
    """`tiny.CHAT_TEMPLATE` for contents that are text or lists of parts, with the given placeholders."""
    parts = (
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        "{{ {'image': IMAGE, 'audio': AUDIO}.get(part.type, part.text) }}{% endfor %}{% endif %}"
    )
    parts = parts.replace("IMAGE", repr(image)).replace("AUDIO", repr(audio))
    return tiny.CHAT_TEMPLATE.replace("{{ message.content }}", parts)


def tokenizer_with(tokens):
    """`tiny.tokenizer()` with special tokens added, from id `tiny.VOCAB` on."""
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(tokens, special_tokens=True)
    return tokenizer


def llava_processor(side=8):
    """Pictures are resized to `side`, and get a token for each 4 × 4 pixels."""
    return transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": side}, crop_size={"height": side, "width": side}),
        tokenizer_with(_LLAVA_TOKENS),
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=chat_template("<image>"),
    )


def llava(side=8, **text_overrides):
    vision = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**vision, image_size=side, patch_size=4, initializer_range=0.3),
        text_config=tiny.lm_config(**({"vocab_size": tiny.VOCAB + len(_LLAVA_TOKENS)} | text_overrides)),
        image_token_index=tiny.VOCAB,
        image_seq_length=(side // 4) ** 2,
        vision_feature_layer=-1,
    )
    torch.manual_seed(0)
    return transformers.LlavaForConditionalGeneration(config)


class Qwen2VLImageOnlyProcessor(transformers.Qwen2VLProcessor):
    """A processor's parts are its constructor's arguments. This leaves out video, which needs torchvision."""

    def __init__(self, image_processor=None, tokenizer=None, chat_template=None, **kwargs):
        super().__init__(image_processor, tokenizer, chat_template=chat_template, **kwargs)


def qwen2_vl_processor():
    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 128 * 128})
    template = chat_template("<|vision_start|><|image_pad|><|vision_end|>")
    return Qwen2VLImageOnlyProcessor(images, tokenizer_with(_QWEN_TOKENS), chat_template=template)


def qwen2_vl(**text_overrides):
    text = {
        "vocab_size": tiny.VOCAB + len(_QWEN_TOKENS),
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "initializer_range": 0.3,
        # A small base, so that each of the three axes turns enough to matter.
        "rope_parameters": {"rope_type": "default", "rope_theta": 10.0, "mrope_section": [2, 3, 3]},
        "pad_token_id": tiny.PAD,
        "eos_token_id": tiny.EOS,
        "bos_token_id": None,
    }
    names = ("image", "video", "vision_start", "vision_end")
    config = transformers.Qwen2VLConfig(
        text_config=text | text_overrides,
        vision_config={
            "depth": 1,
            "embed_dim": 16,
            "hidden_size": (text | text_overrides)["hidden_size"],
            "num_heads": 2,
            "patch_size": 4,
            "initializer_range": 0.3,
        },
        **{f"{name}_token_id": tiny.VOCAB + i for i, name in enumerate(names)},
    )
    torch.manual_seed(0)
    return transformers.Qwen2VLForConditionalGeneration(config)


def whisper_processor(language="en", task="transcribe"):
    """Makes `(8, 20)` features. Text starts with the start, language, task and no-timestamps tokens."""
    return transformers.WhisperProcessor(
        transformers.WhisperFeatureExtractor(8, RATE, hop_length=800, chunk_length=1, n_fft=800),
        transformers.WhisperTokenizer(
            dict(WHISPER_IDS),
            [],
            pad_token="<|endoftext|>",
            extra_special_tokens=_WHISPER_SPECIAL[1:],
            language=language,
            task=task,
        ),
    )


def whisper(**overrides):
    """Multilingual, as released: `generate` detects the language unless it is given one."""
    ids = {name: WHISPER_IDS[f"<|{name}|>"] for name in _WHISPER_NAMES.split()}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), ids["endoftext"])
    tokens["decoder_start_token_id"] = ids["startoftranscript"]
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    settings = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    settings |= {"vocab_size": len(WHISPER_IDS), "d_model": 32, "num_mel_bins": 8, "init_std": 0.5}
    settings |= {"max_source_positions": 10, "max_target_positions": 48, "begin_suppress_tokens": None}
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**(settings | tokens | overrides)))
    model.generation_config = transformers.GenerationConfig(
        **tokens,
        max_length=48,
        is_multilingual=True,
        lang_to_id={f"<|{name}|>": ids[name] for name in ("en", "zh", "de")},
        task_to_id={name: ids[name] for name in ("translate", "transcribe")},
        no_timestamps_token_id=ids["notimestamps"],
        prev_sot_token_id=ids["startofprev"],
        return_timestamps=False,
        begin_suppress_tokens=[WHISPER_IDS["Ġ"], ids["endoftext"]],
        suppress_tokens=[WHISPER_IDS["?"], ids["startoftranscript"], *range(ids["translate"], ids["notimestamps"])],
    )
    return model
