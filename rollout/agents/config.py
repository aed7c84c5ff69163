"""The settings that say what happens in an episode."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from rollout.section import Section

_LISTED = BeforeValidator(lambda given: [given] if isinstance(given, str) else given)


class AgentConfig(Section):
    """With no agent, environment or tools, an episode is one reply to the prompt."""

    agent: str | None = None
    """Your async function that plays an episode, as my.py:name."""
    env: str | None = None
    """Your class with reset and step, as my.py:Name."""
    tools: Annotated[list[str], _LISTED] = []
    """Your functions that the model may call, each as my.py:name."""
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], _LISTED] = []
    """Strings that end a reply. They stay in it."""
    max_turns: int = Field(10, ge=1)
    """The most replies that the model gives in one trajectory."""
    episode_timeout: float = Field(3600, gt=0)
    """Seconds after which an episode fails. Time in the generator's queue does not count."""

    @property
    def single_turn(self) -> bool:
        return self.agent is None and self.env is None and not self.tools
