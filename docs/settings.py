"""Write settings.md from the types:  python docs/settings.py"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from segtrial.settings import SettingsFile

INTRODUCTION = """# Settings

Defaults are overridden by `-c FILE`, and that by flags and `key=value` pairs. Sizes and spacings are in the order x,
y, z: right, front, head. A dotted name is a nested key in YAML. `${...}` is not expanded.

```sh
segtrial train DATA -c configs/pancreas.yaml --minutes 1 'augment.flips=[x]' window.overlap=0.25
```

This page is generated from [`segtrial/settings`](../segtrial/settings) by `python docs/settings.py`.
"""


def parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from parts(argument)


def section(kind: type[BaseModel], prefix: str = "") -> Iterator[str]:
    heading, summary = (f"`{prefix[:-1]}`", kind.__doc__) if prefix else ("Training", "")
    yield from (
        f"## {heading}",
        "",
        *([summary, ""] if summary else []),
        "| Setting | Default | Meaning |",
        "|---|---|---|",
    )
    nested = {}
    for name, field in kind.model_fields.items():
        found = list(parts(field.annotation))
        for part in found:
            if isinstance(part, type) and issubclass(part, BaseModel):
                nested[f"{name}.NAME" if get_origin(field.annotation) is dict else name] = part
        if field.description:
            choices = [value for part in found if get_origin(part) is Literal for value in get_args(part)]
            listed = f" Choices: {', '.join(map(str, dict.fromkeys(choices)))}." if choices[1:] else ""
            default = "required" if field.is_required() else json.dumps(field.default).replace('"', "")
            yield f"| `{prefix}{name}` | {'' if default in ('null', '[]') else default} | {field.description}{listed} |"
    yield ""
    for name, inner in nested.items():
        yield from section(inner, f"{prefix}{name}.")


def page() -> str:
    return "\n".join([INTRODUCTION, *section(SettingsFile)])


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page(), encoding="utf-8")
