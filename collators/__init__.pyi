from .autoencoder import AutoencoderCollator as AutoencoderCollator
from .causal_lm import CausalLMCollator as CausalLMCollator
from .embeds import EmbedsCollator as EmbedsCollator
from .encoder_decoder import EncoderDecoderCollator as EncoderDecoderCollator
from .tensor import TensorCollator as TensorCollator
