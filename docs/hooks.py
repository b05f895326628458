"""Gives MkDocs the pages that lie outside docs/, and the names for the API reference."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
OUTSIDE = ["CHANGELOG.md", "CONTRIBUTING.md", "LICENSE", "models/**/*.*", "examples/**/*.*"]


def on_files(files: Files, config: MkDocsConfig) -> None:
    for path in (path for pattern in OUTSIDE for path in ROOT.glob(pattern)):
        name = path.relative_to(ROOT).as_posix()
        files.append(File(name, str(ROOT), config.site_dir, config.use_directory_urls))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Links are written for the repository. In the site, docs/ and the root are one folder."""
    if page.file.src_dir == str(ROOT):
        return re.sub(r"\]\(((?:\.\./)*)docs/", r"](\1", markdown)
    return markdown.replace("](../", "](") + (reference() if page.file.name == "api" else "")


def reference() -> str:
    """An entry for each name of the stored public interface, with only the members named there."""
    text = (ROOT / "tests/public_interface.txt").read_text()
    classes = re.findall(r"^class (kp[\w.]+):", text, re.M)
    modules: dict[str, dict[str, list[str]]] = {}
    for path in re.findall(r"^(?:class )?(kp\.[a-zA-Z][\w.]*+)(?!\(\)\.)", text, re.M):
        owner, _, name = path.rpartition(".")
        if owner in classes:
            module, _, kind = owner.rpartition(".")
            modules[module][kind].append(name)
        else:
            modules.setdefault(owner, {}).setdefault(name, [])
    lines = []
    for module, names in modules.items():
        lines.append(f"\n## `{module}`")
        for name, members in names.items():
            path = f"kerasperf{module.removeprefix('kp')}.{name}"
            options = f"members: {members or False}, inherited_members: {members}"
            lines.append(f"\n::: {path}\n    options: {{{options}}}")
    return "\n".join(lines)
