"""An agent written for the OpenAI Agents SDK. It knows nothing of Rollbook."""

from agents import Agent, ModelSettings, RunConfig, Runner, function_tool
from agents.models.openai_responses import OpenAIResponsesModel
from openai import AsyncOpenAI

WORKED_EXAMPLE = [
    {"role": "user", "content": "Zoe runs the project. Where do I send the report?"},
    {"type": "function_call", "call_id": "shown", "name": "office", "arguments": '{"name": "Zoe"}'},
    {"type": "function_call_output", "call_id": "shown", "output": "Zoe works in Porto."},
    {"role": "assistant", "content": "Porto."},
]


async def ask(question: str, offices: dict[str, str], client: AsyncOpenAI) -> str:
    @function_tool
    def office(name: str) -> str:
        """Find where a person works."""
        return f"{name} works in {offices[name]}." if name in offices else f"There is no {name}."

    clerk = Agent(
        name="Clerk",
        instructions="Answer with the city.",
        tools=[office],
        model=OpenAIResponsesModel("gpt-5", client),
        model_settings=ModelSettings(tool_choice="office"),
    )
    history = [*WORKED_EXAMPLE, {"role": "user", "content": question}]
    result = await Runner.run(clerk, history, run_config=RunConfig(tracing_disabled=True))
    return result.final_output
