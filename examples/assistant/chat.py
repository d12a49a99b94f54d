"""Says a few things to a trained model, with stock Rasa alone: python chat.py MODEL"""

import asyncio
import logging
import sys

from rasa.core.agent import Agent
from rasa.utils.log_utils import configure_structlog

MESSAGES = [
    "hello there",
    "may I take my bike",
    "a ticket from Paris to Vienna",
    "yes please",
    "bye",
]


async def chat(model: str) -> None:
    agent = Agent.load(model)
    for message in MESSAGES:
        print(f"you: {message}")
        for reply in await agent.handle_text(message):
            print(f"bot: {reply['text']}")


if __name__ == "__main__":
    configure_structlog(logging.WARNING)
    asyncio.run(chat(sys.argv[1]))
