"""vLLM's own Qwen2.5-VL, with a processor that has an image's limits in `size` alone."""

import shutil
import tempfile

from support import image_text
from support.process import fresh
from support.releases import only_since
from support.seeing import SCENES, seeing_llm, show
from support.skipping import assert_needed, with_and_without

PATCH = "registry.pixel_limits"


def sees_and_sizes(source):
    from vllm.multimodal import MULTIMODAL_REGISTRY

    with tempfile.TemporaryDirectory() as folder:  # a new one, as vLLM keeps a folder's processor
        llm = seeing_llm(shutil.copytree(source, folder, dirs_exist_ok=True))
        assert show(llm, SCENES[:1])
        # A GPU's worker asks this as it measures the memory.
        assert MULTIMODAL_REGISTRY.get_max_multimodal_tokens(llm.llm_engine.model_config)


def check(folder):
    return with_and_without({PATCH: sees_and_sizes}, folder)[PATCH]


@only_since("0.7.2", "it has no such class")
def test_the_patch_is_needed(tmp_path):
    assert_needed(fresh(check, image_text.save(tmp_path, "qwen2_5_vl")), "'int' and 'NoneType'")
