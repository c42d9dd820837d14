import sys

from spanattn.compat import flash_mla

sys.modules[__name__] = sys.modules[f"{__name__}.flash_mla_interface"] = flash_mla
