"""The clicks of a user in the Prefect and MLflow UIs."""

import re


def sign_in(page, service, deployment):
    """Follow the link that `up` shows. Returns the address of this deployment's page."""
    page.set_default_timeout(90_000)
    page.goto(service.prefect_sign_in_url)
    page.get_by_role("link", name="crossval").first.wait_for()
    return f"{service.prefect_url}/v2/deployments/deployment/{service.prefect.deployments()[deployment]['id']}"


def add_schedule(page, service, deployment, cron):
    page.goto(sign_in(page, service, deployment))
    page.get_by_role("button", name="Schedule", exact=True).click()
    dialog = page.get_by_role("dialog")
    dialog.get_by_role("tab", name="Cron").click()
    dialog.get_by_role("textbox", name="Value").first.fill(cron)
    dialog.get_by_role("button", name="Save").click()
    dialog.wait_for(state="hidden")


def compare_from_form(page, service, data, steps, without):
    """The ID of the flow run."""
    page.goto(f"{sign_in(page, service, 'compare')}/run")
    page.get_by_role("textbox", name="data", exact=True).fill(str(data))
    for method in without:
        page.get_by_role("button", name=f"Remove {method} tag").click()
    for description, value in {"Train for this many steps": steps, "Keep this many training cases": 2}.items():
        field = page.get_by_text(description).locator("xpath=ancestor::*[.//*[@role='tab']][1]")
        field.get_by_role("tab", name="int").click()
        field.get_by_role("spinbutton").fill(str(value))
    page.get_by_role("button", name="Submit").click()
    page.get_by_role("button", name="View run").click()
    page.wait_for_url(re.compile("flow-run"))
    run = re.search("flow-run/([0-9a-f-]+)", page.url)[1]
    # Without a GPU, drawing the run's graph would take the training's processor.
    page.goto("about:blank")
    return run


def follow_to_report(page, service, run):
    """From the first entry on a run's page, to the frame in which MLflow shows the report."""
    page.goto(f"{service.prefect_url}/v2/runs/flow-run/{run}")
    first = page.get_by_role("tabpanel").get_by_role("listitem").filter(has_text="INFO").first
    page.goto(first.get_by_role("link", name="report.html").get_attribute("href"))
    return page.frame_locator("iframe")


def report_table(report, heading):
    """The cells of the table that has this heading, by method and by heading."""
    table = report.get_by_role("table").filter(has_text=heading)
    table.wait_for()
    headings, *rows = [row.locator("th, td").all_inner_texts() for row in table.get_by_role("row").all()]
    return {row[0]: dict(zip(headings, row, strict=True)) for row in rows}


def mlflow_groups(page, parameter, metrics):
    """From a comparison's page to the table of its runs. The cells of the groups' rows, by group and by metric."""
    comparison = re.search("/runs/([0-9a-f]+)", page.url)[1]
    page.get_by_role("link", name="Runs", exact=True).first.click()
    search = page.get_by_test_id("search-box")
    search.fill(f"tags.mlflow.parentRunId = '{comparison}'")
    search.press("Enter")
    page.get_by_role("button", name="Group by").click()
    page.get_by_role("menuitemcheckbox", name=parameter, exact=True).click()
    page.keyboard.press("Escape")
    page.get_by_role("button", name="Columns", exact=True).click()
    for metric in metrics:
        page.get_by_role("textbox", name="Search columns").fill(metric)
        page.get_by_role("dialog").get_by_text(metric, exact=True).first.click()
    page.keyboard.press("Escape")
    groups = {}
    # The grid splits each row into a pinned part, with the name, and a scrolling part.
    for row in page.get_by_role("row").filter(has_text="Group:").all():
        parts = page.locator(f"[role=row][row-index='{row.get_attribute('row-index')}']")
        name = re.search(r"Group:\s*([\w-]+)", row.inner_text())[1]
        cells = {metric: parts.locator(f"[col-id='metrics.`{metric}`']").inner_text() for metric in metrics}
        groups[name] = {metric: text.removesuffix(" (average)") for metric, text in cells.items()}
    return groups
