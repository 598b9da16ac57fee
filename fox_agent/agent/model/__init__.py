"""From observations to Q-values and actions: inputs, encoder, network, head and policy."""
