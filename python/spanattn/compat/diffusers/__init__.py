"""spanattn for diffusers: as every model's attention, or with a sparse mask in one video pipeline."""

from spanattn.compat.diffusers._accelerate import Acceleration, accelerate
from spanattn.compat.diffusers._backend import attention_backend, register
from spanattn.compat.diffusers._capture import capture

__all__ = ["Acceleration", "accelerate", "attention_backend", "capture", "register"]
