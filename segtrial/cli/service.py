"""`up`, `retrain`, `rollback`, `export` and `clean`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from segtrial import api
from segtrial.cli import output
from segtrial.cli.options import (
    CommonFlags,
    Data,
    Model,
    Plugin,
    SettingOverrides,
    TrainFlags,
    load_settings,
    refuse_keys,
)
from segtrial.plugins.loading import load
from segtrial.storage.workspace import Workspace


def up(
    *,
    prefect_port: Annotated[int, Parameter(help="The Prefect server's port. Default: 4200.")] = 4200,
    mlflow_port: Annotated[int, Parameter(help="The MLflow server's port. Default: 5000.")] = 5000,
    host: Annotated[str, Parameter(help="The address to listen on. Default: 127.0.0.1.")] = "127.0.0.1",
    config: Annotated[
        Path | None, Parameter(name=["--config", "-c"], help="A YAML file that says which models to retrain, and when.")
    ] = None,
    plugin: Plugin = None,
    common: CommonFlags = CommonFlags(),
) -> None:
    """Serve the Prefect UI, the MLflow UI and scheduled retraining, until Ctrl-C."""
    from segtrial.services.servers import Address
    from segtrial.services.up import Addresses, run_service

    def announce(addresses: Addresses) -> None:
        facts = {
            "Prefect": addresses.prefect_sign_in_url or addresses.prefect_url,
            "MLflow": addresses.mlflow_url,
            **({"User": addresses.user, "Password": addresses.password} if addresses.password else {}),
            **{f"Review {name}": url for name, url in addresses.review_urls.items()},
            "Scheduled": ", ".join(addresses.models) or "nothing",
            "To stop": "Ctrl-C",
        }
        output.show(addresses, common, facts=facts)

    servers = Address(host, prefect_port), Address(host, mlflow_port)
    run_service(Workspace.open(common.workspace), *servers, config, announce, plugin or ())


def retrain(
    data: Data, /, *pairs: SettingOverrides, flags: TrainFlags = TrainFlags(), common: CommonFlags = CommonFlags()
) -> None:
    """Train a new model, and make it the champion (the model in use) only if it is better."""
    settings = load_settings(
        flags.config, refuse_keys(pairs, "compare", "cluster", "tune", "registration"), flags.flags(), flags.plugin
    )
    result = api.retrain(data, settings.training(), settings.retrain, workspace=common.workspace)
    champion = f"{result.champion_uri}, version {result.champion_version}" if result.champion_uri else "none yet"
    facts, masks = {"Decision": result.decision, "Champion": champion}, result.incoming
    if masks:
        facts |= {"Incoming": masks.headline(), "Review": str(masks.review or "nothing")}
        output.report_errors(masks.errors)
    if result.reviewed:
        uses = Counter(each.use for each in result.reviewed)
        facts["Reviewed"] = ", ".join(f"{count} {use}" for use, count in uses.items())
    output.show(result, common, [masks.least_trusted(flagged=True)] if masks else [], facts)


def rollback(
    name: Annotated[str, Parameter(help="The model's name in MLflow's registry.")],
    /,
    *,
    common: CommonFlags = CommonFlags(),
) -> None:
    """Restore a model's previous champion."""
    result = api.rollback(name, workspace=common.workspace)
    output.show(result, common, facts={"Champion": f"{result.champion_uri}, version {result.champion_version}"})


def export(
    model: Model,
    folder: Annotated[Path, Parameter(name="OUT", help="A new or empty folder, or a new file that ends in .onnx.")],
    /,
    *,
    plugin: Plugin = None,
    common: CommonFlags = CommonFlags(),
) -> None:
    """Write a model as one ONNX file or as an MLflow folder. Neither needs the workspace."""
    load(*(plugin or ()))
    path = api.export(model, folder, workspace=common.workspace)
    needs = {"It needs": path / "requirements.txt"} if path.is_dir() else {}
    output.show({"path": path}, common, facts={"Model": path, **needs})


def clean(
    *,
    dry_run: Annotated[bool, Parameter(help="Only report how much would be freed.")] = False,
    unfinished: Annotated[bool, Parameter(help="Also remove stopped runs, which then cannot resume.")] = False,
    common: CommonFlags = CommonFlags(),
) -> None:
    """Delete the cache and old checkpoints. Models and runs in progress are kept."""
    freed = api.clean(dry_run=dry_run, unfinished=unfinished, workspace=common.workspace)
    output.show({"freed_bytes": freed}, common, facts={"Would free" if dry_run else "Freed": f"{freed / 1e6:,.1f} MB"})
