"""Asks a Gemma 3, Gemma 4 or Qwen3.5 about a picture: python describe_picture.py SOURCE PICTURE [QUESTION]"""

import sys

import gllm_ext

source, picture, *words = sys.argv[1:]
model = gllm_ext.load_model(source, vision=True)  # This finds the mmproj file beside a GGUF model.
processor = gllm_ext.load_processor(source)

content = [{"type": "image", "path": picture}, {"type": "text", "text": " ".join(words) or "Describe this picture."}]
inputs = processor.apply_chat_template(
    [{"role": "user", "content": content}],
    add_generation_prompt=True,
    tokenize=True,
    return_dict=True,
    return_tensors="pt",
)
output = model.generate(**inputs, max_new_tokens=100)
print(processor.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))
