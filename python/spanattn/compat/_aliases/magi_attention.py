import sys
from types import ModuleType

from spanattn.compat import magi

package = ModuleType(f"{magi.__name__}_attention")
vars(package).update(functional=magi, __path__=[], __spec__=__spec__)
sys.modules[__name__] = package
sys.modules[f"{__name__}.functional"] = magi
