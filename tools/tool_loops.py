#!/usr/bin/env python3
"""Give ten small tasks that need tools to agents of LangChain and pydantic-ai, on `packwise serve`.

    pip install langchain langchain-openai 'pydantic-ai-slim[openai]'

A task is finished if the agent calls a tool, stops by itself within six requests, and has the expected words in its answer.
"""

import argparse
from collections.abc import Callable

import local_server

MAX_REQUESTS = 6
Tool = Callable[..., str]
Agent = Callable[[str, list[Tool]], tuple[str, int]]
"""Takes a question and tools, and returns the answer and the number of calls."""


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return {"oslo": "-3 degrees and snowing", "cairo": "34 degrees and sunny"}.get(city.lower(), "unknown city")


def multiply(a: int, b: int) -> str:
    """Multiply two integers."""
    return str(a * b)


def get_stock_price(ticker: str) -> str:
    """Get the latest price of a stock by its ticker symbol."""
    return "187 dollars" if ticker.upper() == "ACME" else "unknown ticker"


def get_order_status(order_id: int) -> str:
    """Look up the status of an order."""
    return "delayed until Thursday" if order_id == 4417 else "no such order"


def read_file(path: str) -> str:
    """Read a text file."""
    return "The password is marmalade." if path.endswith("notes.txt") else "no such file"


def get_time() -> str:
    """Get the current time."""
    return "14:37"


def convert_currency(amount: float, source: str, target: str) -> str:
    """Convert an amount of money from one currency to another."""
    return f"{amount * 1.5:g} {target}"


def find_phone_number(name: str) -> str:
    """Find a contact's phone number."""
    return "555-0142" if "dentist" in name.lower() else "no such contact"


TASKS: list[tuple[str, list[Tool], str]] = [
    ("What is the weather in Oslo?", [get_weather], "snow"),
    ("What is 123 times 457?", [multiply], "56211"),
    ("How much is a share of ACME?", [get_stock_price], "187"),
    ("Where is my order 4417?", [get_order_status], "thursday"),
    ("Read notes.txt and tell me the password.", [read_file], "marmalade"),
    ("What time is it?", [get_time], ":37"),
    ("Convert 40 EUR to CAD.", [convert_currency], "60"),
    ("What is the phone number of the contact named dentist?", [find_phone_number, get_time], "555-0142"),
    ("How warm is it in Cairo now?", [multiply, get_weather, read_file], "34"),
    ("Multiply 19 by 23.", [get_stock_price, get_order_status, multiply], "437"),
]


def langchain_agent(url: str) -> Agent:
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(base_url=url, api_key="unused", model="", temperature=0, max_completion_tokens=200)

    def run(question: str, tools: list[Tool]) -> tuple[str, int]:
        state = {"messages": [{"role": "user", "content": question}]}
        messages = create_agent(model, tools).invoke(state, {"recursion_limit": 2 * MAX_REQUESTS})["messages"]
        return messages[-1].content, sum(message.type == "tool" for message in messages)

    return run


def pydantic_ai_agent(url: str) -> Agent:
    import pydantic_ai
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel("", provider=OpenAIProvider(base_url=url, api_key="unused"))

    def run(question: str, tools: list[Tool]) -> tuple[str, int]:
        agent = pydantic_ai.Agent(model, tools=tools, model_settings={"temperature": 0, "max_tokens": 200})
        result = agent.run_sync(question, usage_limits=pydantic_ai.UsageLimits(request_limit=MAX_REQUESTS))
        parts = [part for message in result.all_messages() for part in message.parts]
        return result.output, sum(part.part_kind == "tool-return" for part in parts)

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--binary", default="target/release/packwise")
    args = parser.parse_args()
    with local_server.start(args.binary, [args.model]) as server:
        for name, make_agent in ("LangChain", langchain_agent), ("pydantic-ai", pydantic_ai_agent):
            agent, finished = make_agent(f"http://127.0.0.1:{server.port}/v1"), 0
            for question, tools, expected in TASKS:
                try:
                    answer, calls = agent(question, tools)
                except RuntimeError as error:  # Both libraries raise one at their limit.
                    answer, calls = repr(error), 0
                is_finished = calls > 0 and expected in answer.lower().replace(",", "")
                finished += is_finished
                print(
                    f"{'ok    ' if is_finished else 'FAILED'} {calls} calls  {question}  {answer[:150]!r}", flush=True
                )
            print(f"{name}: {finished} of {len(TASKS)}")


if __name__ == "__main__":
    main()
