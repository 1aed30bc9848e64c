"""Internal: the cases, inputs, reference and bounds that prove a kernel right."""
