"""Chat templates in the manner of well-known ones, written for these tests."""

HERMES = """\
{%- if tools %}{{ '<|im_start|>system\\n<tools>' }}{% for tool in tools %}{{ tool | tojson }}{% endfor %}
{{- '</tools>Call them in <tool_call>.<|im_end|>\\n' }}{% endif %}
{%- for message in messages %}
{%- if message.role == 'tool' %}{{ '<|im_start|>user\\n<tool_response>' + message.content + '</tool_response>' }}
{%- else %}{{ '<|im_start|>' + message.role + '\\n' }}{{ CONTENT }}{% endif %}
{%- for call in message.tool_calls or [] %}{{ '\\n<tool_call>\\n' }}{{ call.function | tojson }}{{ '\\n</tool_call>' }}
{%- endfor %}{{ '<|im_end|>\\n' }}
{%- endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

CHATML = HERMES.replace("CONTENT", "message.content")

# It keeps reasoning only since the last user message.
DROPS_REASONING = HERMES.replace(
    "CONTENT",
    "message.content.split('</think>')[-1] "
    "if message.role == 'assistant' and 'user' in messages[loop.index0:] | map(attribute='role') else message.content",
)

# It trims content, has nothing after the end token, and ends a call with another token than a reply.
LLAMA = """\
{{- '<|begin|>' }}
{%- if tools %}{{ '<|header|>system<|end_header|>\\n\\n' }}{{ tools | tojson }}{{ '<|eot|>' }}{% endif %}
{%- for message in messages %}
{{- '<|header|>' + ('ipython' if message.role == 'tool' else message.role) + '<|end_header|>\\n\\n' }}
{%- if message.tool_calls %}{% set call = message.tool_calls[0].function %}
{%- if message.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}
{{- '{"name": "' + call.name + '", "parameters": ' }}{{ call.arguments | tojson }}{{ '}<|eom|>' }}
{%- else %}{{ message.content | trim }}{{ '<|eot|>' }}{% endif %}
{%- endfor %}{% if add_generation_prompt %}{{ '<|header|>assistant<|end_header|>\\n\\n' }}{% endif %}"""
LLAMA_TOKENS = ["<|begin|>", "<|header|>", "<|end_header|>", "<|eot|>", "<|eom|>"]

PLAIN = """\
{%- for message in messages %}{{ message.role + ': ' + message.content + '\\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ 'assistant:' }}{% endif %}"""
