"""The built-in pack: every place where vllm_hijack changes vLLM, one folder a group.

Planning imports these modules, so they import vLLM and torch only inside a patch.
"""

from pathlib import Path

import vllm_hijack_profiles
from vllm_hijack.core.packs import patches_in

PATCHES = patches_in(__name__)
PROFILES = Path(vllm_hijack_profiles.__file__).parent
