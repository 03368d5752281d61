"""`doctor`."""

import shutil
import textwrap

from segtrial import api
from segtrial.cli import output
from segtrial.cli.options import CommonFlags


def doctor(*, common: CommonFlags = CommonFlags()) -> int:
    """Try this machine's devices with every method. Paste the output into a bug report."""
    result = api.doctor(workspace=common.workspace)
    columns, longest = shutil.get_terminal_size().columns, max(len(check.name) for check in result.checks)
    lines = []
    for check in result.checks:
        head = f"{'ok' if check.ok else 'FAILED':<8}{check.name:<{longest + 2}}"
        # A remedy's command must stay whole enough to be copied.
        wrapper = textwrap.TextWrapper(columns, head, " " * len(head), break_long_words=False, break_on_hyphens=False)
        lines.append(wrapper.fill(check.detail))
    failed = [check.name for check in result.checks if not check.ok]
    rate, busy = result.steps_per_second, result.busy_percent
    facts = {
        **result.versions,
        **{f"{result.device} {index}": name for index, name in enumerate(result.devices)},
        "Precision": result.precision or "unknown",
        "Step rate": "not measured" if rate is None else f"{rate:.1f} a second, with a small network",
        "Device busy": "not measured" if busy is None else f"{busy:.0f}%",
        "Result": f"failed: {', '.join(failed)}" if failed else f"all {len(result.checks)} checks passed",
    }
    output.show(result, common, facts=facts, notes=["", *lines, ""])
    return 1 if failed else 0
