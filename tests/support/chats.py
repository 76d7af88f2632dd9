"""Chat templates for generated checkpoints, and requests as clients send them."""

import shutil

import tokenizers
import transformers

# It takes strings, starts with BOS, and prints tools and their calls whole.
TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for message in messages %}{{ '[' + message.role + ']' + message.content }}"
    "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}[assistant]"
    "{% if enable_thinking is false %}!{% endif %}{% endif %}"
)


def with_chats(source, folder, template=TEMPLATE):
    """Copy a checkpoint, and give it a template and a tokenizer that adds BOS, as Llama has."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    start = tokenizer.bos_token
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{start} $A", special_tokens=[(start, tokenizer.bos_token_id)]
    )
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


def chat(content="Hi", **fields):
    return {"model": "m", "messages": [{"role": "user", "content": content}], **fields}


def picture_part(url):
    return {"type": "image_url", "image_url": {"url": url}}
