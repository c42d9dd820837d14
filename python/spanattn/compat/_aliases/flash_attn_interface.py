import sys

from spanattn.compat import flash_attn_interface

sys.modules[__name__] = flash_attn_interface
