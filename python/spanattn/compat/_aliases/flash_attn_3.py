import sys
from types import ModuleType

from spanattn.compat import flash_attn_interface

package = ModuleType("spanattn.compat.flash_attn_3")
vars(package).update(flash_attn_interface=flash_attn_interface, __path__=[], __spec__=__spec__)
sys.modules[__name__] = package
sys.modules[f"{__name__}.flash_attn_interface"] = flash_attn_interface
