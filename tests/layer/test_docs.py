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


def test_each_variable_is_read_in_one_module_and_has_a_row_in_one_table():
    named = re.compile(r'"(VLLM_(?:HIJACK|CPU)_\w+|VLLM_ENGINE_\w+)"')
    files = [*ROOT.glob("vllm_hijack/**/*.py"), *ROOT.glob("patches/**/*.py")]
    [module] = [path for path in files if named.search(path.read_text())]
    rows = re.findall(r"^\| `(\w+)`", (ROOT / "docs/variables.md").read_text(), re.MULTILINE)
    assert set(named.findall(module.read_text())) <= set(rows)


def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                known = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in known, (page.name, file, anchor)
