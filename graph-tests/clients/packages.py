"""Uses a server with the `openai` and `anthropic` packages, which check each answer's schema.

`serve::clients` of the integration tests starts the server, with a scripted model, and runs this.
"""

import sys
from collections.abc import Callable

import anthropic
import openai
from anthropic.types import MessageParam, ToolParam
from openai.types.chat import ChatCompletionFunctionToolParam, ChatCompletionMessageParam
from openai.types.responses import FunctionToolParam

SCHEMA: dict[str, object] = {"type": "object", "properties": {"days": {"type": "integer"}}}
ARGUMENTS = ['{"days":2}', '{"days":3}']


def check_raises(kind: type[Exception], text: str, call: Callable[[], object]) -> None:
    try:
        call()
    except kind as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__}")


def check_chat(client: openai.OpenAI) -> None:
    messages: list[ChatCompletionMessageParam] = [{"role": "user", "content": "q"}]
    tool: ChatCompletionFunctionToolParam = {
        "type": "function",
        "function": {"name": "weather", "parameters": SCHEMA},
    }
    chat = client.chat.completions
    whole = chat.create(model="any", messages=messages, tools=[tool], n=2, logprobs=True)
    with chat.stream(
        model="any", messages=messages, tools=[tool], n=2, stream_options={"include_usage": True}
    ) as stream:
        streamed = stream.get_final_completion()
    for answer in [whole, streamed]:
        assert answer.usage and answer.usage.completion_tokens == 20
        for choice in answer.choices:
            assert (choice.message.content, choice.finish_reason) == ("Hi there", "tool_calls")
            assert choice.message.to_dict()["reasoning_content"] == "Hmm."
            calls = choice.message.tool_calls or []
            assert [c.function.arguments for c in calls if c.type == "function"] == ARGUMENTS

    said = whole.choices[0].message
    assert said.tool_calls
    result = {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": "sunny"}
    chat.create(model="any", messages=[], extra_body={"messages": [said.to_dict(), result]})
    check_raises(
        openai.BadRequestError,
        "no tools",
        lambda: chat.create(model="a", messages=messages, tool_choice="required"),
    )


def check_others(client: openai.OpenAI) -> None:
    assert [model.id for model in client.models.list()] == ["model"]
    assert client.models.retrieve("any/name").id == "model"
    completion = client.completions.create(model="any", prompt="q", max_tokens=2, logprobs=1)
    assert completion.choices[0].text == "<think>Hmm."
    vectors = client.embeddings.create(model="any", input=["a", "b"]).data
    assert [round(sum(x * x for x in vector.embedding), 4) for vector in vectors] == [1, 1]
    check_raises(openai.AuthenticationError, "key", client.with_options(api_key="no").models.list)


def check_responses(client: openai.OpenAI) -> None:
    tool: FunctionToolParam = {
        "type": "function",
        "name": "weather",
        "parameters": SCHEMA,
        "strict": False,
    }
    responses = client.responses
    whole = responses.create(model="any", input="q", tools=[tool, {"type": "web_search"}])
    with responses.stream(model="any", input="q", instructions="S", tools=[tool]) as stream:
        numbers = [event.sequence_number for event in stream]
        streamed = stream.get_final_response()
    assert numbers == list(range(len(numbers)))
    for answer in [whole, streamed]:
        assert (answer.status, answer.output_text) == ("completed", "Hi there")
        assert answer.output[0].type == "reasoning"
        assert [i.arguments for i in answer.output if i.type == "function_call"] == ARGUMENTS

    items = [item.to_dict() for item in whole.output]
    items.append({"type": "function_call_output", "call_id": items[2]["call_id"], "output": "hot"})
    cut = responses.create(model="any", max_output_tokens=2, extra_body={"input": items})
    assert cut.incomplete_details and cut.incomplete_details.reason == "max_output_tokens"


def check_messages(client: anthropic.Anthropic) -> None:
    messages: list[MessageParam] = [{"role": "user", "content": "q"}]
    tools: list[ToolParam] = [{"name": "weather", "input_schema": SCHEMA}]
    api = client.messages
    whole = api.create(model="any", max_tokens=99, messages=messages, tools=tools)
    with api.stream(model="any", max_tokens=99, messages=messages, tools=tools) as stream:
        assert "".join(stream.text_stream) == "Hi there"
        streamed = stream.get_final_message()
    count = api.count_tokens(model="any", messages=messages, tools=tools).input_tokens
    for answer in [whole, streamed]:
        assert (answer.stop_reason, answer.usage.output_tokens) == ("tool_use", 10)
        assert answer.usage.input_tokens + (answer.usage.cache_read_input_tokens or 0) == count
        assert [b.thinking for b in answer.content if b.type == "thinking"] == ["Hmm."]
        inputs = [block.input for block in answer.content if block.type == "tool_use"]
        assert inputs == [{"days": 2}, {"days": 3}]

    call = next(block for block in whole.content if block.type == "tool_use")
    messages.append({"role": "assistant", "content": whole.content})
    messages.append(
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id}]},
    )
    assert api.create(model="any", max_tokens=1, messages=messages).stop_reason == "max_tokens"
    check_raises(
        anthropic.BadRequestError,
        "invalid_request_error",
        lambda: api.create(model="any", max_tokens=1, messages=[]),
    )


def main(url: str) -> None:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="key", _strict_response_validation=True)
    check_chat(client)
    check_responses(client)
    # The package's own schema does not allow the base64 that it asks for.
    check_others(openai.OpenAI(base_url=f"{url}/v1", api_key="key"))
    check_messages(
        anthropic.Anthropic(base_url=url, api_key="key", _strict_response_validation=True)
    )


if __name__ == "__main__":
    main(sys.argv[1])
