import sys

from spanattn.compat import flash_attn
from spanattn.compat.flash_attn import bert_padding, flash_attn_interface

sys.modules[__name__] = flash_attn
sys.modules[f"{__name__}.bert_padding"] = bert_padding
sys.modules[f"{__name__}.flash_attn_interface"] = flash_attn_interface
