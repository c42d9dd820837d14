import sys

from spanattn.compat import flash_mla

sys.modules[__name__] = flash_mla
