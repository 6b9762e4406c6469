"""The tables in docs/settings.md are generated from the schema. Run this module to regenerate them."""

import re
from itertools import groupby
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic_core import to_json

from ripieno.settings.inputs import InputTopic
from ripieno.settings.loading import collect_fields, load_settings
from ripieno.settings.placements import Placement

PAGE_PATH = Path(__file__).parents[2] / "docs" / "settings.md"
GENERATED_SECTION_MARKER = "python -m tests.settings.test_reference -->\n"
FIELDS = (
    collect_fields() | collect_fields(InputTopic, "[inputs].") | collect_fields(Placement, "placements.NAME.")
)
del FIELDS["inputs"], FIELDS["placements"]
BOUND_LABELS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}


def format_default(field):
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    return "" if value in (None, (), {}) else f"`{to_json(value).decode()}`"


def format_description(field):
    if get_origin(field.annotation) is Literal:
        limits = "one of " + ", ".join(f"`{choice}`" for choice in get_args(field.annotation))
    else:
        bounds = [
            (label, getattr(constraint, key, None))
            for constraint in field.metadata
            for key, label in BOUND_LABELS.items()
        ]
        limits = ", ".join(f"{label} {bound:,}" for label, bound in bounds if bound is not None)
    return " ".join((field.description or "").split()) + (
        f" {limits[0].upper()}{limits[1:]}." if limits else ""
    )


def format_row(key):
    field = FIELDS[key]
    return f"| `{key.rpartition('.')[2]}` | {format_default(field)} | {format_description(field)} |"


def get_section(key):
    return key.rpartition(".")[0]


def render_page():
    lines = [PAGE_PATH.read_text().partition(GENERATED_SECTION_MARKER)[0] + GENERATED_SECTION_MARKER.rstrip()]
    for name, keys in groupby(sorted(FIELDS, key=lambda key: "." in key), get_section):
        lines += ["", f"### `[{name}]`" if name else "### Top level", ""]
        lines += ["| Key | Default | Meaning |", "|---|---|---|"]
        lines += map(format_row, keys)
    return "\n".join([*lines, ""])


def test_every_setting_has_description():
    assert [key for key, field in FIELDS.items() if not field.description] == []


def test_settings_page_is_up_to_date():
    assert PAGE_PATH.read_text() == render_page(), "run: python -m tests.settings.test_reference"


def test_settings_page_example_loads(tmp_path):
    (tmp_path / "shop.toml").write_text(re.search(r"```toml\n(.*?)```", PAGE_PATH.read_text(), re.DOTALL)[1])
    settings = load_settings(
        config=tmp_path / "shop.toml", overrides={"kafka.password": "secret"}, use_environment=False
    )
    assert settings.events.weights == {"view": 1, "purchase": 5}


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page())
