"""Language models in llama.cpp: quality, speed and memory, beside llama.cpp's own quantizer."""
