"""Write the pages under docs/ that come from the patch records and the profiles."""

from __future__ import annotations

from pathlib import Path

import vllm_hijack_patches
from vllm_hijack.compat.release import SUPPORTED
from vllm_hijack.core.capability import BUILT_IN
from vllm_hijack.core.packs import Packs
from vllm_hijack.core.profile_file import load_profile
from vllm_hijack.core.record import Patch

DOCS = Path(__file__).parents[1] / "docs"
NOTE = "<!-- Written by scripts/generate_docs.py. Change the source, then run it. -->"


def pages() -> dict[str, str]:
    packs = Packs(capabilities={c.name: c for c in BUILT_IN})
    packs.add(vllm_hijack_patches)
    return {"catalogue.md": _catalogue(packs), "features.md": _features(packs)}


def _catalogue(packs: Packs) -> str:
    entries = [_entry(patch) for patch in sorted(packs.patches, key=lambda p: p.id)]
    introduction = (
        "Every built-in patch. `vllm-hijack plan` shows which of them apply to your installation,\n"
        "and `VLLM_HIJACK_SKIP` leaves out any of them, by id or by the group before the dot."
    )
    return "\n\n".join([NOTE, "# Patch catalogue", introduction, *entries]) + "\n"


def _entry(patch: Patch) -> str:
    facts = {
        f"{patch.how.capitalize()}s": ", ".join(f"`{target}`" for target in patch.targets),
        "vLLM": ", ".join(patch.releases or SUPPORTED),
        "Needs": ", ".join(f"`{need.name}`" for need in patch.needs),
        "If a target differs": "the start stops" if patch.required else "the patch steps aside",
        "Early": "must be on before its module is imported" if patch.early else "",
        "Needless from": patch.fixed_in,
    }
    lines = [f"- {name}: {value}" for name, value in facts.items() if value]
    return "\n\n".join([f"## {patch.id}", patch.reason, "\n".join(lines)])


def _features(packs: Packs) -> str:
    profiles = [load_profile(name, packs) for name in packs.profiles]
    rows = [
        ["Feature", "Capability", *(f"`{p.name}`" for p in profiles)],
        ["---"] * (2 + len(profiles)),
        *(
            [c.description, f"`{c.name}`", *("yes" if p.supports(c) else "no" for p in profiles)]
            for c in BUILT_IN
        ),
        ["**Evidence**", "", *(p.evidence for p in profiles)],
    ]
    introduction = (
        "An engine that asks for a feature marked no is refused at start-up, by name. Without\n"
        "`portable_runtime`, yes means that the layer leaves it to vLLM, whose own limits\n"
        "for the device apply. [Profiles](profiles.md) explains the evidence levels."
    )
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return "\n\n".join([NOTE, "# Features by profile", introduction, table]) + "\n"


if __name__ == "__main__":
    for name, text in pages().items():
        (DOCS / name).write_text(text)
