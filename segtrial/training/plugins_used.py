"""The plug-ins that a run uses. One that is loaded but not used does not change the run."""

from segtrial.errors import InputError
from segtrial.plugins import catalogue
from segtrial.plugins.sources import refresh_sources, sources
from segtrial.settings import AUTO, BASELINE, UNET, Settings
from segtrial.storage.records import digest


def require_names(settings: Settings) -> None:
    """Refuse a method, loss or network that nothing defines."""
    for kind, name in _chosen(settings).items():
        catalogue.require_known(kind, name)


def plugins_used(settings: Settings) -> list[catalogue.Definition]:
    chosen = _chosen(settings).items()
    return [catalogue.find(kind, name) for kind, name in chosen if name not in catalogue.BUILT_IN[kind]]


def plugin_sources(settings: Settings) -> dict[str, str]:
    """Return the source code of the plug-ins that the run uses, by file name."""
    texts: dict[str, str] = {}
    for definition in plugins_used(settings):
        for name, text in sources(definition.function).items():
            # Two plug-ins may have one file name.
            texts[name if texts.get(name, text) == text else f"{definition.kind}/{name}"] = text
    return texts


def plugin_digest(settings: Settings) -> str:
    """Hash the source code of the run's plug-ins, but not their paths. Without plug-ins, the result is empty."""
    texts = sorted(plugin_sources(settings).values())
    return digest(texts) if texts else ""


def require_unchanged(settings: Settings, prepared_with: str) -> None:
    """Refuse a plug-in that has changed since `prepare`, as happens when a notebook's cell is edited."""
    for definition in plugins_used(settings):
        refresh_sources(definition.function)
    if plugin_digest(settings) != prepared_with:
        raise InputError("A plug-in has changed since this run was prepared. Call `prepare` again.")


def _chosen(settings: Settings) -> dict[catalogue.Kind, str]:
    # `auto` chooses among the built-in ones.
    method = BASELINE if settings.method == AUTO else settings.method
    network = UNET if settings.network.name == AUTO else settings.network.name
    return {"method": method, "loss": settings.loss, "network": network}
