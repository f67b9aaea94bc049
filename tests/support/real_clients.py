"""Today's clients against the parrot. This is a script for an environment that has them.

It takes the server's URL and key, and prints what each client got as JSON. The parrot's cue
`[call]` calls the weather tool, and after a tool's result it answers.
"""

import asyncio
import json
import sys
import traceback
from typing import Literal

import agents
import litellm
import openai
from langchain.agents import create_agent
from langchain.agents.structured_output import ToolStrategy
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field

URL, KEY = sys.argv[1:]
GREEDY = {"model": "m", "temperature": 0}
CALLS = []
litellm.telemetry = False
agents.set_tracing_disabled(True)


class Weather(BaseModel):
    """Get the weather."""

    city: Literal["Zürich", "Oslo"]
    days: int = Field(ge=1, le=7)


def weather(city: Literal["Zürich", "Oslo"], days: Literal[1, 2]) -> str:
    """Get the weather."""
    CALLS.append({"city": city, "days": days})
    return "20"


def asking(cue):
    return [{"role": "user", "content": cue}]


def result_of(call):
    content = weather(**json.loads(call.function.arguments))
    return {"role": "tool", "tool_call_id": call.id, "content": content}


class Strict(BaseModel):
    """Get the weather."""

    city: Literal["Zürich", "Oslo"]
    days: Literal[1, 2]


TOOL = openai.pydantic_function_tool(Strict, name="weather")


def openai_chat(stream):
    chats = openai.OpenAI(base_url=URL, api_key=KEY).chat.completions

    def ask(messages, **more):
        if not stream:
            return chats.parse(**GREEDY, messages=messages, **more).choices[0].message
        with chats.stream(**GREEDY, messages=messages, **more) as events:
            return events.get_final_completion().choices[0].message

    first = ask(history := asking("[call]"), tools=[TOOL])
    last = ask([*history, first, *map(result_of, first.tool_calls)], tools=[TOOL])
    return last.content, ask(asking("[answer]"), response_format=Weather).parsed


def openai_responses(stream):
    responses = openai.OpenAI(base_url=URL, api_key=KEY).responses

    def ask(items, **more):
        if not stream:
            return responses.parse(**GREEDY, input=items, **more)
        with responses.stream(**GREEDY, input=items, **more) as events:
            return events.get_final_response()

    first = ask(history := asking("[call]"), tools=[TOOL])
    call = first.output[-1]
    result = weather(**call.parsed_arguments.model_dump())
    done = {"type": "function_call_output", "call_id": call.call_id, "output": result}
    last = ask([*history, *first.output, done], tools=[TOOL])
    return last.output_text, ask("[answer]", text_format=Weather).output_parsed


def with_litellm(stream, provider="hosted_vllm"):
    def ask(messages, **more):
        where = {"model": f"{provider}/m", "api_base": URL, "api_key": KEY, "temperature": 0}
        reply = litellm.completion(messages=messages, stream=stream, **where, **more)
        return (litellm.stream_chunk_builder(list(reply)) if stream else reply).choices[0].message

    tools = json.loads(json.dumps([TOOL]))
    first = ask(history := asking("[call]"), tools=tools)
    assert first.reasoning_content == "I need a tool."
    last = ask([*history, first, *map(result_of, first.tool_calls)], tools=tools)
    answer = ask(asking("[answer]"), response_format=Weather)
    return last.content, Weather.model_validate_json(answer.content)


def langchain(stream, **settings):
    model = ChatOpenAI(
        **GREEDY, base_url=URL, api_key=KEY, streaming=stream, stream_usage=True, **settings
    )
    last = create_agent(model, [weather]).invoke({"messages": asking("[call]")})["messages"][-1]
    assert last.usage_metadata["output_tokens"] < 30
    # This sends tool_choice="required" with two tools. The parrot has no liking for either.
    both = create_agent(model, response_format=ToolStrategy(Weather | Strict))
    assert both.invoke({"messages": asking("[answer]")})["structured_response"].days
    model.with_structured_output(Weather, method="function_calling").invoke("[answer]").city.strip()
    return last.text, model.with_structured_output(Weather).invoke("[answer]")


def agents_sdk(stream, kind=agents.OpenAIChatCompletionsModel):
    async def run(cue, **settings):
        model = kind("m", openai.AsyncOpenAI(base_url=URL, api_key=KEY))
        tools = [agents.function_tool(weather)]
        settings["model_settings"] = agents.ModelSettings(temperature=0)
        agent = agents.Agent("a", instructions="Help.", model=model, tools=tools, **settings)
        if not stream:
            return (await agents.Runner.run(agent, cue)).final_output
        running = agents.Runner.run_streamed(agent, cue)
        async for _ in running.stream_events():
            pass
        return running.final_output

    return asyncio.run(run("[call]")), asyncio.run(run("[answer]", output_type=Weather))


CLIENTS = {
    "openai": openai_chat,
    "openai, responses": openai_responses,
    "litellm": with_litellm,
    "litellm, as openai": lambda stream: with_litellm(stream, "openai"),
    "langchain": langchain,
    "langchain, responses": lambda stream: langchain(stream, use_responses_api=True),
    "agents": agents_sdk,
    "agents, responses": lambda stream: agents_sdk(stream, agents.OpenAIResponsesModel),
}


def outcome(client, stream):
    CALLS.clear()
    try:
        text, answer = client(stream)
        return {"calls": [*CALLS], "text": text, "answer": answer.model_dump()}
    except Exception:
        return {"error": traceback.format_exc()}


print(json.dumps({name: [outcome(own, s) for s in (False, True)] for name, own in CLIENTS.items()}))
