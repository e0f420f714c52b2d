"""What each weight format costs in accuracy, beside llama.cpp's formats on the same tokens."""
