"""A seeded sample of what `soak.py` runs by the thousand."""

import pytest

from properties.judge import judge, search
from properties.laws import LAWS
from properties.strategies import programs


@pytest.mark.ranks(3)
@pytest.mark.parametrize("law", LAWS)
def test_generated_program_obeys(law, ranks):
    search(programs(ranks, law), judge, [f"{law} on {ranks} ranks"])
