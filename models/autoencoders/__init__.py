"""Ready-made autoencoders."""

from transformers import AutoConfig, AutoModel

from .plain import Autoencoder, AutoencoderConfig
from .quantized import VectorQuantizedAutoencoder, VectorQuantizedAutoencoderConfig
from .sparse import SparseAutoencoder, SparseAutoencoderConfig
from .variational import VariationalAutoencoder, VariationalAutoencoderConfig

__all__ = [
    "Autoencoder",
    "AutoencoderConfig",
    "SparseAutoencoder",
    "SparseAutoencoderConfig",
    "VariationalAutoencoder",
    "VariationalAutoencoderConfig",
    "VectorQuantizedAutoencoder",
    "VectorQuantizedAutoencoderConfig",
]

for _model in (Autoencoder, SparseAutoencoder, VariationalAutoencoder, VectorQuantizedAutoencoder):
    AutoConfig.register(_model.config_class.model_type, _model.config_class, exist_ok=True)
    AutoModel.register(_model.config_class, _model, exist_ok=True)
