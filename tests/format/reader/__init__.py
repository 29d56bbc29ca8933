"""A second reader of bundles, which follows spec/ and shares no code with smolpack.

Keep it so: when it disagrees with smolpack, mend the spec first, and then whichever is wrong.
"""

from .bundle import Bundle, open_bundle
from .rules import RefusedError
from .signatures import signers
from .store import Store

__all__ = ["Bundle", "RefusedError", "Store", "open_bundle", "signers"]
