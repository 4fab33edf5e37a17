"""Tools and reasoning as text, for a template that has no place for them.

Training rewrites the messages in Python. The saved template starts with the same rewriting in Jinja, so that a server
shows the model what it trained on. That Jinja uses only features that llama.cpp's engine supports too.
"""

import itertools
from typing import Any, NamedTuple

from paddle_post.data.conversation import Message, Role, Turns, json_text

# The same words as in templates/chatml.jinja, so that a model sees one convention.
_TOOLS_INTRODUCTION = (
    'You can call these functions. Write each call as JSON with "name" and "arguments" in <tool_call></tool_call>.'
)


def with_calls_as_text(turns: Turns) -> Turns:
    plain: list[Message] = []
    for is_result, run in itertools.groupby(turns, lambda turn: turn.role == "tool"):
        if is_result:
            plain.append(Message("user", "\n".join(f"<tool_response>\n{one.content}\n</tool_response>" for one in run)))
            continue
        for turn in run:
            calls = [json_text({"name": call.name, "arguments": call.arguments}) for call in turn.tool_calls]
            parts = [turn.content, *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
            plain.append(turn._replace(content="\n".join(filter(None, parts)), tool_calls=()))
    return tuple(plain)


def with_tools_as_text(turns: Turns, tools: list[dict[str, Any]], role: Role) -> Turns:
    text = "\n".join([_TOOLS_INTRODUCTION, "<tools>", *map(json_text, tools), "</tools>"])
    if turns and role == turns[0].role == "user":
        return (turns[0]._replace(content=f"{text}\n\n{turns[0].content}"), *turns[1:])
    if turns and turns[0].role == "system":
        return (turns[0]._replace(content=f"{turns[0].content}\n\n{text}"), *turns[1:])
    return (Message("system", text), *turns)


class Fallbacks(NamedTuple):
    """What a template needs written as text, and the form in which it takes messages."""

    reasoning: bool
    calls: bool
    tools: bool
    tools_role: Role
    content_as_parts: bool
    reasoning_key: str | None
    null_content: bool  # this field and the next apply to a template that writes calls itself
    arguments_as_text: bool

    def jinja(self) -> str:
        """Return Jinja statements that rewrite `messages` and `tools` without output, or "" if none are needed."""
        passes = [(self.reasoning, self._reasoning), (self.calls, self._calls)]
        passes += [(self.tools and not self.calls, self._native_calls), (self.tools, self._tools)]
        statements = "\n".join(make() for is_needed, make in passes if is_needed)
        lines = (
            f"set as_text = namespace(messages=[], calls=[], text='')\n{statements}".splitlines() if statements else []
        )
        return "".join(f"{{%- {line.strip()} %}}\n" for line in lines if line.strip())

    def _append(self, role: str, fields: str = "") -> str:
        content = "[{'type': 'text', 'text': as_text.text}]" if self.content_as_parts else "as_text.text"
        return f"set as_text.messages = as_text.messages + [{{'role': '{role}', 'content': {content}{fields}}}]"

    def _append_reply(self, fields: str = "") -> str:
        """Append an assistant message, with the reasoning of `message` if the template has a place for it."""
        plain, key = self._append("assistant", fields), self.reasoning_key
        with_reasoning = self._append("assistant", f"{fields}, '{key}': message.{key}")
        return f"if message.{key}\n{with_reasoning}\nelse\n{plain}\nendif" if key else plain

    def _native_calls(self) -> str:
        """A template that was not written for tools may take their calls in one form only, as DeepSeek's do."""
        to_text = "set arguments = arguments if arguments is string else arguments | tojson"
        return _for_each_message(rf"""
            if message.tool_calls
                set as_text.calls = []
                for call in message.tool_calls
                    set arguments = call.function.arguments or {{}}
                    {to_text * self.arguments_as_text}
                    set function = {{'name': call.function.name, 'arguments': arguments}}
                    set as_text.calls = as_text.calls + [{{'id': call.id, 'type': 'function', 'function': function}}]
                endfor
                set as_text.text = {_text_of("message")}{" or none" * self.null_content}
                {self._append_reply(", 'tool_calls': as_text.calls")}
        """)

    def _reasoning(self) -> str:
        return _for_each_message(rf"""
            set reasoning = message.reasoning_content or message.reasoning or message.thinking
            if message.role == 'assistant' and reasoning
                set as_text.text = '<think>\n' + reasoning + '\n</think>\n\n' + {_text_of("message")}
                if message.tool_calls
                    {self._append("assistant", ", 'tool_calls': message.tool_calls")}
                else
                    {self._append("assistant")}
                endif
        """)

    def _calls(self) -> str:
        is_parts = "result is sequence and result is not mapping and result and result[0].type == 'text'"
        return _for_each_message(rf"""
            if message.role == 'tool'
                set result = message.content
                set result = {_text_of("message")} if result is string or ({is_parts}) else result | tojson
                set earlier = as_text.text + '\n' if not loop.first and loop.previtem.role == 'tool' else ''
                set as_text.text = earlier + '<tool_response>\n' + result + '\n</tool_response>'
                if loop.last or loop.nextitem.role != 'tool'
                    {self._append("user")}
                endif
            elif message.tool_calls
                set as_text.text = {_text_of("message")}
                for call in message.tool_calls
                    set arguments = call.function.arguments or {{}}
                    set arguments = arguments if arguments is string else arguments | tojson
                    set written = '{{"name": ' + (call.function.name | tojson) + ', "arguments": ' + arguments + '}}'
                    set earlier = as_text.text + '\n' if as_text.text else ''
                    set as_text.text = earlier + '<tool_call>\n' + written + '\n</tool_call>'
                endfor
                {self._append_reply()}
        """)

    def _tools(self) -> str:
        question = f" + '\\n\\n' + {_text_of('messages[0]')}\nset messages = messages[1:]"
        return rf"""
            if tools
                set has_system = messages[0].role in ['system', 'developer']
                set as_text.text = {_text_of("messages[0]")} + '\n\n' if has_system else ''
                set as_text.text = as_text.text + '{_TOOLS_INTRODUCTION}\n<tools>\n'
                for tool in tools
                    set as_text.text = as_text.text + (tool | tojson) + '\n'
                endfor
                set messages = messages[1:] if has_system else messages
                set as_text.text = as_text.text + '</tools>'{question * (self.tools_role == "user")}
                set as_text.messages = []
                {self._append(self.tools_role)}
                set messages = as_text.messages + messages
                set tools = none
            endif
        """


def _text_of(message: str) -> str:
    """Return Jinja for a message's text. It avoids looping over parts, which would make vLLM always send parts."""
    content = f"{message}.content"
    return f"({content} if {content} is string else ({content} or []) | map(attribute='text') | join(''))"


def _for_each_message(branches: str) -> str:
    """Wrap `branches`, which must end inside an `if`, in a loop. Messages that match no branch are unchanged."""
    return f"""
        set as_text.messages = []
        for message in messages
            {branches}
            else
                set as_text.messages = as_text.messages + [message]
            endif
        endfor
        set messages = as_text.messages
    """
