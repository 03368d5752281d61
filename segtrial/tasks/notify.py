"""Post a message through one of Prefect's notification blocks."""

import logging

from prefect.blocks.abstract import NotificationBlock
from prefect.blocks.core import Block
from prefect.blocks.notifications import AppriseNotificationBlock, CustomWebhookNotificationBlock  # noqa: F401

from segtrial.errors import InputError
from segtrial.orchestration.stage import uncached_task
from segtrial.text import without_passwords

logger = logging.getLogger(__name__)


def load_block(slug: str) -> NotificationBlock:
    """Prefect finds only the kinds of block whose module was imported, hence the import above."""
    try:
        block = Block.load(slug)
    except (ValueError, KeyError) as error:
        raise InputError(
            f"retrain.notify names '{slug}', which is not a Prefect block. Create one under Blocks in the "
            "Prefect UI, and name it as TYPE/NAME, such as slack-webhook/lab."
        ) from error
    if not isinstance(block, NotificationBlock):
        raise InputError(f"retrain.notify names '{slug}', which is not a notification block. Name a webhook's.")
    return block


@uncached_task
def notify(slug: str, subject: str, body: str) -> None:
    """A webhook that is down changes no decision, so its failure is only a warning."""
    try:
        block = load_block(slug)
        with block.raise_on_failure():
            # Declared async, but it runs to its end when called from plain code.
            block.notify(without_passwords(body), subject)  # type: ignore[unused-coroutine]
    except Exception as error:  # The error's text may hold the webhook's address, which is a secret.
        logger.warning("The notification through %s failed (%s). Check that block.", slug, type(error).__name__)
