"""The settings, the optimizer and the output of `optdsl lora`."""
