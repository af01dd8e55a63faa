"""Makes PEFT's adapters work on packed weights, and reads and writes them as llama.cpp's GGUF LoRAs."""
