"""Generation and logprobs as pure functions, for training code."""
