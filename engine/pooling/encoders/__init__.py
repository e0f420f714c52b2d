"""What turns the tokens of several texts into their last hidden states."""
