"""Cuts a rule's programs at each evaluation of the model, so that no backend sees one."""
