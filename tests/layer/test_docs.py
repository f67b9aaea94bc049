import re
import runpy

from support.installs import add_pack
from support.process import ROOT, cli, report


def block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]


def test_the_generated_pages_are_current():
    for name, text in runpy.run_path(str(ROOT / "scripts/generate_docs.py"))["pages"]().items():
        assert (ROOT / "docs" / name).read_text() == text, "run scripts/generate_docs.py"


def test_the_example_profile_loads(tmp_path):
    (tmp_path / "mine.toml").write_text(block("profiles.md", "toml"))
    cli("plan", "--profile", tmp_path / "mine.toml", check=True)


def test_the_example_pack_fits(tmp_path):
    planned = report("plan", path=[add_pack(tmp_path, "acme", block("patches.md", "python"))])
    assert [p["selected"] for p in planned["patches"] if p["pack"] == "acme"] == [True]
