#!/bin/sh
# Talks with a model from a script: two turns of a chat, and then an answer in JSON.
#
#   sh examples/chat.sh model.gguf
set -e
model=${1:-HuggingFaceTB/SmolLM2-135M-Instruct}

printf '%s\n' "What is the capital of France?" "And of Italy?" |
  gllm-ext chat "$model" --system "Answer in one sentence." --max-new-tokens 30

echo "Is Paris in France?" | gllm-ext generate "$model" --json-schema '{"enum": [{"answer": true}, {"answer": false}]}'
