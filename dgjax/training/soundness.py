from dgjax.training.integrity import model_checksum

__all__ = ["model_checksum"]
