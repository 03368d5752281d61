"""The plug-ins that a run uses. One that is loaded but not used does not change the run."""

from segtrial.config import Settings
from segtrial.plugins import catalogue
from segtrial.plugins.sources import sources
from segtrial.storage import digest


def plugins_used(settings: Settings) -> list[catalogue.Definition]:
    """Raises `InputError` for a name that nothing defines."""
    chosen: dict[catalogue.Kind, str] = {
        "method": settings.method,
        "loss": settings.loss,
        "network": settings.network.name,
    }
    return [catalogue.find(kind, name) for kind, name in chosen.items() if name not in catalogue.BUILT_IN[kind]]


def plugin_sources(settings: Settings) -> dict[str, str]:
    """Their texts, by file name."""
    texts: dict[str, str] = {}
    for definition in plugins_used(settings):
        for name, text in sources(definition.function).items():
            # Two plug-ins may have one file name.
            texts[name if texts.get(name, text) == text else f"{definition.kind}/{name}"] = text
    return texts


def plugin_digest(settings: Settings) -> str:
    """It covers their texts, but not where the files lie. It is empty for a run without plug-ins."""
    texts = sorted(plugin_sources(settings).values())
    return digest(texts) if texts else ""
