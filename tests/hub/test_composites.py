from pathlib import Path

from bridge.backends.tosa import LOWERINGS
from bridge.hub.composites import EXPANSIONS


def test_the_glossary_has_every_composite():
    glossary = (Path(__file__).parents[2] / "docs" / "glossary.md").read_text("utf-8")
    composites = [*EXPANSIONS, *(kind for kind in LOWERINGS if kind.endswith("Last"))]
    assert [kind for kind in composites if f"`{kind}`" not in glossary] == []
