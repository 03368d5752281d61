"""This package's HTML templates, in which all values are escaped."""

from importlib import resources

import jinja2


def render(name: str, filters: dict | None = None, **values: object) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters.update(filters or {})
    return environment.from_string(resources.files(__package__).joinpath(name).read_text("utf-8")).render(values)
