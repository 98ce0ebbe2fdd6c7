#pragma once

#include <string_view>

namespace winnow {

// DeepSeek-V3.2 is published with an encoder in Python and no chat template. This is its format as one.
//
// That encoder takes `developer` for a kind of user, whom the assistant answers, while OpenAI's clients mean a system
// message. So it is a turn only where an answer follows. System text after a user's message or a tool's result comes
// before the assistant's opening, where the encoder would put it inside the answer.
inline constexpr std::string_view kDeepSeekV32Template = R"jinja(
{%- macro tools_block(tools) %}


## Tools

You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "<｜DSML｜function_calls>" block like the following as part of your reply to the user:
<｜DSML｜function_calls>
<｜DSML｜invoke name="$FUNCTION_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$FUNCTION_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜function_calls>

String and scalar parameters should be specified as is without any escaping or quotes, while lists and objects should use JSON format. The "string" attribute should be set to "true" for string type parameters and "false" for other types (numbers, booleans, arrays, objects).

If the thinking_mode is enabled, then after function results you should strongly consider outputting a thinking block. Here is an example:

<｜DSML｜function_calls>
...
</｜DSML｜function_calls>

<function_results>
...
</function_results>

<think>...thinking about results</think>

Here are the functions available in JSONSchema format:
<functions>
{% for tool in tools %}
{{ tool.function | tojson }}
{% endfor %}
</functions>
{% endmacro -%}

{%- macro calls_block(calls) -%}
  {{ '\n\n<｜DSML｜function_calls>\n' }}
  {%- for call in calls -%}
    <｜DSML｜invoke name="{{ call.function.name }}">{{ '\n' }}
    {%- for key, value in call.function.arguments.items() -%}
      <｜DSML｜parameter name="{{ key }}" string="{{ (value is string) | tojson }}">
      {{- value if value is string else value | tojson -}}
      </｜DSML｜parameter>{{ '' if loop.last else '\n' }}
    {%- endfor -%}
    {{ '\n</｜DSML｜invoke>\n' }}
  {%- endfor -%}
  </｜DSML｜function_calls>
{%- endmacro -%}

{#- Not empty if the message at `index` is a user's turn. -#}
{%- macro is_turn(index) -%}
  {%- set answered = index + 1 == messages | length or messages[index + 1].role == 'assistant' -%}
  {%- set after_result = index > 0 and messages[index - 1].role == 'tool' -%}
  {{ 'yes' if messages[index].role == 'user' or (messages[index].role == 'developer' and answered and not after_result) }}
{%- endmacro -%}

{#- `owed` starts the assistant's opening, until that is written. `calls` counts those without a result. -#}
{%- set state = namespace(last_turn=0, tools=tools, owed=none, calls=0) -%}
{%- for index in range(messages | length) if is_turn(index) %}{% set state.last_turn = index %}{% endfor -%}

<｜begin▁of▁sentence｜>
{%- for message in messages -%}
  {%- set before = none if loop.first else messages[loop.index0 - 1].role -%}
  {%- set after = none if loop.last else messages[loop.index0 + 1].role -%}
  {%- set thinks = enable_thinking and loop.index0 >= state.last_turn -%}
  {%- set is_system = message.role in ['system', 'developer'] and not is_turn(loop.index0) -%}
  {%- if state.tools and not is_system %}{{ tools_block(state.tools) }}{% set state.tools = none %}{% endif -%}

  {%- if is_system -%}
    {{ '' if loop.first else '\n\n' }}{{ message.content }}{{ tools_block(message.tools) if message.tools }}
  {%- elif message.role == 'assistant' -%}
    {{ (message.reasoning_content or '') + '</think>' if thinks }}{{ message.content }}
    {{- calls_block(message.tool_calls) if message.tool_calls }}<｜end▁of▁sentence｜>
    {%- set state.calls = (message.tool_calls or []) | length -%}
  {%- elif message.role == 'tool' -%}
    {{ raise_exception('A tool message answers no call') if state.calls == 0 }}
    {{- '\n\n<function_results>' if before != 'tool' }}{{ '\n<result>' + message.content + '</result>' }}
    {{- '\n</function_results>' if after != 'tool' }}
    {%- set state.calls = state.calls - 1 -%}
    {%- set state.owed = '\n\n' -%}
  {%- else -%}
    <｜User｜>{{ tools_block(message.tools) if message.role == 'developer' and message.tools }}
    {{- "\n\n# The user's message is: " if message.role == 'developer' }}{{ message.content }}
    {%- set state.owed = '<｜Assistant｜>' -%}
  {%- endif -%}

  {%- set opens = add_generation_prompt if loop.last else after == 'assistant' or is_turn(loop.index) -%}
  {%- if state.owed and opens -%}
    {{ state.owed }}{{ '<think>' if thinks else '</think>' }}
    {%- set state.owed = none -%}
  {%- endif -%}
{%- endfor -%}
{{ tools_block(state.tools) if state.tools }})jinja";

}  // namespace winnow
