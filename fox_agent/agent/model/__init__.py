"""From observations to values: inputs, network, head and policy."""
