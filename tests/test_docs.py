"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("models/*/README.md")]
WITH_PROGRAMS = [
    "checkpoints",
    "from-horovod",
    "many-workers",
    "memory",
    "optimizer-state",
    "optimizers",
    "overflow",
    "precision",
    "predicting",
    "sharding",
    "speech",
    "throughput",
    "timeline",
    "virtual-workers",
]
SELF_CONTAINED = ["README.md", *(f"docs/{page}.md" for page in WITH_PROGRAMS)]


@pytest.mark.usefixtures("restored_process")
@pytest.mark.parametrize("page", SELF_CONTAINED)
def test_examples_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    names = {}
    exec("\n".join(blocks), names)
    assert int(names["model"].optimizer.iterations) > 0


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
            name, _, anchor = target.partition("#")
            path = page.parent / name if name else page
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            if not path.exists() or (anchor and anchor not in anchors):
                broken.append((page.name, target))
    assert not broken
