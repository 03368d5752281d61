"""Read a release's user docs for what they show: names, command lines and files."""

import re
import shlex
import shutil
from string import Template

_FOR_DEVELOPERS = ("architecture.md", "benchmarks.md")
_IN_WORDS = ("trained.epochs", "epoch.metrics", "listener.on_step", "listener.on_epoch")
"""Attributes that the docs describe without spelling them."""
_NOT_SHOWN = re.compile(
    r"api score takes segments "
    r"|extend method takes more_cases "
    r"|(extend Context|extend Group|library Epoch)$"
    r"|flag .* --(no|empty)-"
    r"|mlflow compare params (retrain|tune|registration)\."
)


def user_docs(tree):
    """The text of all that a user reads in the release whose files are in `tree`."""
    pages = [page for page in tree.glob("docs/*.md") if page.name not in _FOR_DEVELOPERS]
    files = [*tree.glob("examples/*.py"), *tree.glob("configs/*"), *tree.glob("docker/*.yaml")]
    return "\n".join(path.read_text("utf-8") for path in [tree / "README.md", *sorted(pages), *sorted(files)])


def is_promised(line, docs):
    """Whether users were told of a line of `surface`."""
    if line.startswith("attribute "):
        name = line.removeprefix("attribute ")
        return name in _IN_WORDS or bool(re.search(rf"\b{re.escape(name)}\b", docs))
    return not _NOT_SHOWN.match(line)


def command_lines(docs):
    """Each `segtrial ...` in a block of shell, in a file's comments, in Compose's commands or within a sentence."""
    docs = Template(docs.replace("\\\n", " ")).safe_substitute(dict(re.findall(r"^([A-Z]+)=(\S+)$", docs, re.M)))
    shell = "\n".join(re.findall(r"```sh\n(.*?)```", docs, re.S))
    found = [
        *re.findall(r"^segtrial .*", shell, re.M),
        *re.findall(r"^# +(segtrial .*)", docs, re.M),
        *re.findall(r"^segtrial .* --plugin .*", docs, re.M),
        *(words.replace(",", "") for words in re.findall(r"command: \[(segtrial, .*)\]", docs)),
        # Without arguments, or with --json alone, a sentence only names a command.
        *re.findall(r"`(segtrial \w+ (?!--json`)[^`]+)`", docs),
    ]
    return sorted({shlex.join(shlex.split(line, comments=True)) for line in found})


def copy_files(tree, folder):
    """Copy the examples and the settings files. Those for `segtrial up` go into `services/`."""
    for name in ("examples", "configs"):
        shutil.copytree(tree / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    (services := folder / "services").mkdir()
    shutil.copy(tree / "docker" / "models.yaml", services)
    for index, text in enumerate(re.findall(r"```yaml\n(# segtrial up .*?)```", user_docs(tree), re.S)):
        (services / f"from-the-docs-{index}.yaml").write_text(text)
