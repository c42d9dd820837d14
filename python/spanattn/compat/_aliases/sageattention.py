import sys

from spanattn.compat import sageattention

sys.modules[__name__] = sys.modules[f"{__name__}.core"] = sageattention
