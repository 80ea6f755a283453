"""Whether FP8 learns as well as bfloat16: the same weights and data, in each precision."""
